# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""Records a forward pass as a program over the C kernels in `kernels/`, and runs it without the GIL."""

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset


cdef extern from "kernels/program.h" nogil:
    enum:
        DM_COLUMNS
        DM_STREAMS
        DM_PAGE
        DM_MAX_HEAD_DIM
        DM_MOST_LANES
        DM_GROUP
        DM_MOST_GROUP_BYTES

    ctypedef enum dm_type:
        DM_TYPE_COUNT

    ctypedef struct dm_format:
        const char *name
        int values, span

    const dm_format *DM_FORMATS
    int dm_block_bytes(dm_type type)

    ctypedef struct dm_rows:
        float *data
        size_t row_stride, block_stride
        int width, outputs_only

    ctypedef struct dm_weight:
        char *panels
        const float *bias
        int count, inputs
        dm_type type

    ctypedef struct dm_attention:
        char *cache
        size_t page_bytes
        int element_bytes, heads, kv_heads, head_dim, value_dim, window
        const float *rotations
        const float *query_norm
        const float *key_norm

    ctypedef enum dm_kind:
        DM_EMBED, DM_SELECT, DM_NORM, DM_QUANTIZE, DM_LINEAR, DM_LINEAR_ADD, DM_LINEAR_GATED
        DM_MOVE, DM_ROTATE, DM_ATTEND, DM_MERGE

    ctypedef struct dm_op:
        dm_kind kind
        dm_rows source "in"
        dm_rows out
        dm_weight weight
        char *quantized
        dm_attention attention
        const float *scale
        float epsilon
        int sum_lanes

    ctypedef struct dm_batch:
        int rows, sequences, outputs, moves, pages_stride
        const int32_t *tokens
        const int32_t *positions
        const int32_t *slots
        const int32_t *parents
        const int32_t *starts
        const int32_t *pages
        const int32_t *output_rows
        const int32_t *move_slots

    ctypedef struct dm_plan:
        pass

    ctypedef struct dm_step:
        dm_batch batch
        dm_plan plan

    ctypedef struct dm_isa:
        const char *name
        int lanes

    ctypedef struct dm_pool:
        pass

    const dm_isa *dm_supported_isa(int rank)
    void dm_pack(const dm_weight *weight, int lanes, const char *rows, int first, int count)
    size_t dm_stream_bytes(const dm_weight *weight, int lanes)
    int dm_make_plan(dm_plan *plan, const dm_batch *batch, const dm_attention *shape, int threads)
    void dm_free_plan(dm_plan *plan)
    dm_pool *dm_new_pool(int threads)
    void dm_free_pool(dm_pool *pool)
    int dm_run(dm_pool *pool, const dm_isa *isa, const dm_op *ops, int op_count, const dm_step *step)


COLUMNS = DM_COLUMNS
PAGE_SIZE = DM_PAGE
MAX_HEAD_DIM = DM_MAX_HEAD_DIM
FORMATS = tuple(DM_FORMATS[index].name.decode() for index in range(<int>DM_TYPE_COUNT))


def instruction_sets():
    names = []
    while dm_supported_isa(len(names)):
        names.append(dm_supported_isa(len(names)).name.decode())
    return names


cdef const int32_t *_integers(const int32_t[::1] values) noexcept:
    return &values[0]


cdef const float *_floats(const float[::1] values) noexcept:
    if values is None:
        return NULL
    return &values[0]


cdef class Rows:
    cdef dm_rows c
    cdef readonly object array

    def __cinit__(self, array, int width, bint outputs_only):
        cdef float[:, :, :] view = array
        cdef size_t row_stride = array.strides[0] // sizeof(float), block_stride = array.strides[1] // sizeof(float)
        self.c = dm_rows(&view[0, 0, 0], row_stride, block_stride, width, outputs_only)
        self.array = array

    @property
    def width(self):
        return self.c.width

    @property
    def outputs_only(self):
        return bool(self.c.outputs_only)


cdef class Matrix:
    cdef dm_weight c
    cdef int _lanes
    cdef object _owned
    cdef readonly int outputs
    cdef readonly size_t size_bytes

    def __cinit__(self, str format, int outputs, int inputs, bias, int lanes, allocate):
        self.c = dm_weight(NULL, _floats(bias), (outputs + 2 * lanes - 1) // (2 * lanes), inputs, FORMATS.index(format))
        if inputs % max(DM_COLUMNS, DM_FORMATS[<int>self.c.type].values):
            raise ValueError(f"{inputs} inputs are not whole blocks of {format}.")
        self.size_bytes = DM_STREAMS * dm_stream_bytes(&self.c, lanes)
        cdef uint8_t[::1] panels = allocate(self.size_bytes)
        self.c.panels = <char *>&panels[0]
        self.outputs = outputs
        self._lanes = lanes
        self._owned = panels, bias

    def fill(self, int first, const uint8_t[:, ::1] rows not None):
        cdef int row_bytes = self.c.inputs // DM_FORMATS[<int>self.c.type].values * dm_block_bytes(self.c.type)
        if rows.shape[1] != row_bytes or not 0 <= first <= self.outputs - rows.shape[0]:
            raise ValueError("The rows do not fit the matrix.")
        with nogil:
            dm_pack(&self.c, self._lanes, <const char *>&rows[0, 0], first, rows.shape[0])


cdef class Program:
    cdef const dm_isa *_isa
    cdef dm_pool *_pool
    cdef dm_op *_ops
    cdef dm_attention _shape
    cdef int _count, _threads, _sum_lanes
    cdef list _owned
    cdef dict _quantized

    def __cinit__(self, str instruction_set, int threads, *, bint same_sums):
        self._isa = dm_supported_isa(instruction_sets().index(instruction_set))
        self._threads = threads
        self._sum_lanes = DM_MOST_LANES if same_sums else self._isa.lanes
        self._owned = []
        self._quantized = {}
        self._pool = dm_new_pool(threads)
        if not self._pool:
            raise MemoryError(f"Cannot start {threads} threads.")

    def __dealloc__(self):
        dm_free_pool(self._pool)
        PyMem_Free(self._ops)

    def __len__(self):
        return self._count

    @property
    def lanes(self):
        return self._isa.lanes

    cdef dm_op *_add(self, dm_kind kind, Rows source, Rows out, object other=None) except NULL:
        cdef dm_op *ops = <dm_op *>PyMem_Realloc(self._ops, (self._count + 1) * sizeof(dm_op))
        if not ops:
            raise MemoryError
        self._ops = ops
        cdef dm_op *op = &ops[self._count]
        self._count += 1
        self._owned.append((source, out, other))
        memset(op, 0, sizeof(dm_op))
        op.kind = kind
        op.source = source.c
        op.out = out.c
        op.sum_lanes = self._sum_lanes
        return op

    def embed(self, Matrix table not None, Rows out not None):
        self._add(DM_EMBED, out, out, table).weight = table.c

    def select(self, Rows source not None, Rows out not None):
        self._add(DM_SELECT, source, out)

    def rms_norm(self, Rows source not None, scale, float epsilon, Rows out not None):
        cdef dm_op *op = self._add(DM_NORM, source, out, scale)
        op.scale = _floats(scale)
        op.epsilon = epsilon

    def linear(self, Rows source not None, Matrix weight not None, Rows out not None, int column, str combine):
        cdef char *quantized = self._quantize(source, weight) if DM_FORMATS[<int>weight.c.type].span else NULL
        kind = {None: DM_LINEAR, "add": DM_LINEAR_ADD, "gate": DM_LINEAR_GATED}[combine]
        cdef dm_op *op = self._add(kind, source, out, weight)
        op.out.data += column
        op.weight = weight.c
        op.quantized = quantized

    cdef char *_quantize(self, Rows source, Matrix weight) except NULL:
        """Appends the operation that prepares `source` for `weight`, unless the last one has read it so already."""
        cdef dm_op *op = &self._ops[self._count - 1] if self._count else NULL
        if op and op.quantized and op.source.data == source.c.data and op.weight.type == weight.c.type:
            return op.quantized
        size = len(source.array) * (weight.c.inputs // DM_GROUP) * DM_MOST_GROUP_BYTES
        if size not in self._quantized:
            self._quantized[size] = bytearray(size)
        op = self._add(DM_QUANTIZE, source, source)
        op.weight = dm_weight(NULL, NULL, 0, weight.c.inputs, weight.c.type)
        op.quantized = self._quantized[size]
        return op.quantized

    def attention(self, Rows qkv not None, Rows out not None, *, cache, rotations, int heads, int window,
                  query_norm, key_norm, float epsilon):
        cdef uint8_t[:, :, :] pages = cache.view("uint8")
        cdef const float[:, ::1] table = rotations
        cdef int head_dim = table.shape[1]
        cdef dm_op *op
        self._shape = dm_attention(
            <char *>&pages[0, 0, 0], pages.strides[0], cache.itemsize, heads, cache.shape[1], head_dim,
            cache.shape[2] // DM_PAGE - head_dim, window, &table[0, 0], _floats(query_norm), _floats(key_norm),
        )
        for kind in (DM_MOVE, DM_ROTATE, DM_ATTEND, DM_MERGE):
            op = self._add(kind, qkv, out, (cache, rotations, query_norm, key_norm))
            op.attention = self._shape
            op.epsilon = epsilon

    def run(self, batch, int first, int end):
        cdef dm_step step
        cdef int failed
        step.batch = dm_batch(
            len(batch.tokens), len(batch.starts) - 1, len(batch.output_rows), len(batch.moves) // 2, batch.pages_stride,
            _integers(batch.tokens), _integers(batch.positions), _integers(batch.slots), _integers(batch.parents),
            _integers(batch.starts), _integers(batch.pages), _integers(batch.output_rows), _integers(batch.moves),
        )
        with nogil:
            memset(&step.plan, 0, sizeof(dm_plan))
            failed = self._shape.heads and dm_make_plan(&step.plan, &step.batch, &self._shape, self._threads)
            failed = failed or dm_run(self._pool, self._isa, self._ops + first, end - first, &step)
            dm_free_plan(&step.plan)
        if failed:
            raise MemoryError
