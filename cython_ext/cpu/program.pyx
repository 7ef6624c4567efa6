# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""Records a forward pass as a program over the C kernels in `kernels/`, and runs it without the GIL."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int32_t, uint8_t, uintptr_t
from libc.string cimport memset

from array import array as typed_array
from time import perf_counter

from draftmesh.cython_ext.cpu cimport declarations as lib

COLUMNS = lib.DM_COLUMNS
PAGE_SIZE = lib.DM_PAGE
MAX_HEAD_DIM = lib.DM_MAX_HEAD_DIM
MAX_EXPERTS = lib.DM_MAX_EXPERTS
MAX_STATE_DIM = lib.DM_MAX_STATE_DIM
MAX_TAPS = lib.DM_MAX_TAPS
FORMATS = tuple(lib.DM_FORMATS[index].name.decode() for index in range(<int>lib.DM_TYPE_COUNT))
GRID_FORMATS = tuple(name for index, name in enumerate(FORMATS) if lib.dm_has_grid(index))

# In the order of dm_activation.
cdef tuple _ACTIVATIONS = ("identity", "sigmoid", "silu", "gelu", "clamped_silu", "exact_gelu")
cdef dict _KIND_NAMES = {
    lib.DM_NORM: "norm", lib.DM_NORM_ADD: "norm", lib.DM_QUANTIZE: "quantize", lib.DM_ROTATE: "rotate",
    lib.DM_ATTEND: "attend", lib.DM_MERGE: "merge", lib.DM_ROUTE: "route", lib.DM_COMBINE: "combine",
    lib.DM_COMBINE_ADD: "combine", lib.DM_CONVOLVE: "convolve", lib.DM_DELTA: "gated delta",
    lib.DM_CHOOSE: "choose experts", lib.DM_LAYER_NORM: "norm", lib.DM_EMBED: "embed",
}


def delta_node_floats(int key_dim, int value_dim):
    return lib.dm_delta_node_floats(key_dim, value_dim)


def head_page_bytes(int head_dim, int element_bytes):
    return lib.dm_head_page_bytes(head_dim, element_bytes)


def supported_instruction_sets():
    names = []
    while lib.dm_supported_isa(len(names)):
        names.append(lib.dm_supported_isa(len(names)).name.decode())
    return names


def instruction_sets():
    # A set that the build omitted has a name and no kernels.
    return [name for rank, name in enumerate(supported_instruction_sets()) if lib.dm_supported_isa(rank).count_tasks]


def limit_threads(int threads):
    lib.dm_limit_threads(threads)


def interleave(uint8_t[::1] memory not None, nodes):
    cdef const int[::1] numbers = typed_array("i", nodes)
    return lib.dm_interleave(&memory[0], memory.shape[0], &numbers[0], numbers.shape[0])


cdef const int32_t *_integers(values) except? NULL:
    """Returns the address of an array's items. A typed memoryview takes several times as long."""
    cdef Py_buffer view
    PyObject_GetBuffer(values, &view, PyBUF_C_CONTIGUOUS)
    cdef const int32_t *address = <const int32_t *>view.buf
    cdef Py_ssize_t item_bytes = view.itemsize
    PyBuffer_Release(&view)
    if item_bytes != sizeof(int32_t):
        raise ValueError(f"A batch holds integers of 4 bytes, not of {item_bytes}.")
    return address


cdef const float *_floats(const float[::1] values) noexcept:
    if values is None:
        return NULL
    return &values[0]


cdef lib.dm_activation _activation(activation) except *:
    return lib.dm_activation(_ACTIVATIONS.index(activation.kind), activation.alpha, activation.limit)


cdef lib.dm_batch _batch(batch) except *:
    return lib.dm_batch(
        len(batch.tokens), len(batch.starts) - 1, len(batch.output_rows), len(batch.moves) // 2, batch.pages_stride,
        _integers(batch.tokens), _integers(batch.positions), _integers(batch.slots), _integers(batch.parents),
        _integers(batch.starts), _integers(batch.pages), _integers(batch.output_rows), _integers(batch.moves),
        len(batch.state_moves) // 3, _integers(batch.states), _integers(batch.first_nodes),
        _integers(batch.state_moves),
    )


cdef void _free_plans(lib.dm_step *step) noexcept:
    cdef int plan
    for plan in range(lib.DM_MAX_PLANS):
        lib.dm_free_plan(&step.plans[plan])


cdef str _describe(const lib.dm_op *op):
    if op.kind in (lib.DM_LINEAR, lib.DM_LINEAR_ADD, lib.DM_LINEAR_GATED):
        return f"{'experts' if op.experts else 'linear'} {op.weight.inputs}x{op.out.width}"
    return _KIND_NAMES.get(op.kind, "other")


cdef lib.dm_recurrence _recurrence(float[:, :] states, float[:, :] nodes, weights, bias) except *:
    cdef lib.dm_recurrence layer
    memset(&layer, 0, sizeof(layer))
    layer.states, layer.state_stride = &states[0, 0], states.strides[0] // sizeof(float)
    layer.nodes, layer.node_stride = &nodes[0, 0], nodes.strides[0] // sizeof(float)
    layer.weights, layer.bias = _floats(weights), _floats(bias)
    return layer


cdef class Rows:
    cdef lib.dm_rows c
    cdef readonly object array

    def __cinit__(self, array, int width, bint outputs_only):
        cdef float[:, :, :] view = array
        cdef size_t row_stride = array.strides[0] // sizeof(float), block_stride = array.strides[1] // sizeof(float)
        self.c = lib.dm_rows(&view[0, 0, 0], row_stride, block_stride, width, outputs_only)
        self.array = array

    def columns(self, int first, int width):
        cdef Rows view = Rows(self.array, width, self.c.outputs_only)
        if first % lib.DM_COLUMNS and self.c.block_stride != lib.DM_COLUMNS:
            raise ValueError("Only plain rows can be cut inside a block.")
        view.c.data = self.c.data + first // lib.DM_COLUMNS * self.c.block_stride + first % lib.DM_COLUMNS
        return view

    @property
    def width(self):
        return self.c.width

    @property
    def outputs_only(self):
        return bool(self.c.outputs_only)


cdef class Grid:
    cdef lib.dm_grid *c
    cdef lib.dm_type type
    cdef bytearray _owned

    def __cinit__(self, str format, const uint8_t[:, ::1] ranks not None):
        self.type = FORMATS.index(format)
        shape = lib.dm_grid_entries(self.type), lib.DM_GRID_FORMATS[<int>self.type].entry_values
        if format not in GRID_FORMATS or (ranks.shape[0], ranks.shape[1]) != shape:
            raise ValueError(f"The ranks do not fit a grid of {format}.")
        # The kernels load the grid as vectors, which is fastest if none crosses a cache line.
        self._owned = bytearray(sizeof(lib.dm_grid) + 63)
        self.c = <lib.dm_grid *>((<uintptr_t><char *>self._owned + 63) // 64 * 64)
        lib.dm_pack_grid(self.c, self.type, &ranks[0, 0])


cdef class Matrix:
    cdef lib.dm_weight c
    cdef int _lanes
    cdef object _owned
    cdef readonly int outputs
    cdef readonly size_t size_bytes

    def __cinit__(self, str format, int outputs, int inputs, bias, int lanes, allocate, Grid grid=None):
        cdef int count = (outputs + 2 * lanes - 1) // (2 * lanes)
        self.c = lib.dm_weight(NULL, _floats(bias), count, inputs, FORMATS.index(format), NULL)
        if lib.dm_has_grid(self.c.type):
            if grid is None or grid.type != self.c.type:
                raise ValueError(f"A matrix of {format} needs that type's grid.")
            self.c.grid = grid.c
        if inputs % max(lib.DM_COLUMNS, lib.DM_FORMATS[<int>self.c.type].values):
            raise ValueError(f"{inputs} inputs are not whole blocks of {format}.")
        self.size_bytes = lib.DM_STREAMS * lib.dm_stream_bytes(&self.c, lanes)
        cdef uint8_t[::1] panels = allocate(self.size_bytes)
        self.c.panels = <char *>&panels[0]
        self.outputs = outputs
        self._lanes = lanes
        self._owned = panels, bias, grid

    def fill(self, int first, const uint8_t[:, ::1] rows not None):
        cdef int row_bytes = self.c.inputs // lib.DM_FORMATS[<int>self.c.type].values * lib.dm_block_bytes(self.c.type)
        if rows.shape[1] != row_bytes or not 0 <= first <= self.outputs - rows.shape[0]:
            raise ValueError("The rows do not fit the matrix.")
        with nogil:
            lib.dm_pack(&self.c, self._lanes, <const char *>&rows[0, 0], first, rows.shape[0])


cdef class Routing:
    cdef lib.dm_routing c
    cdef tuple _owned
    cdef Rows source, pairs  # `pairs` stands for copies of `source`'s rows, for as long as none have been made.

    def __cinit__(self, int experts, int active, bint renormalize, int max_rows, scales=None):
        if not 0 < active <= experts <= lib.DM_MAX_EXPERTS:
            raise ValueError(f"Cannot choose {active} of {experts} experts.")
        count, groups = bytearray(sizeof(int32_t)), bytearray(experts * sizeof(lib.dm_expert_group))
        pairs, weights = bytearray(max_rows * active * sizeof(int32_t)), bytearray(max_rows * active * sizeof(float))
        rows = bytearray(len(pairs))
        self.c = lib.dm_routing(
            experts, active, renormalize, <int32_t *><char *>count, <lib.dm_expert_group *><char *>groups,
            <int32_t *><char *>pairs, <int32_t *><char *>rows, <float *><char *>weights, _floats(scales),
        )
        self._owned = count, groups, pairs, rows, weights, scales


cdef class Program:
    cdef const lib.dm_isa *_isa
    cdef lib.dm_pool *_pool
    cdef lib.dm_op *_ops
    cdef lib.dm_attention _shapes[lib.DM_MAX_PLANS]
    cdef int _count, _threads, _sum_lanes
    cdef list _owned
    cdef dict _quantized
    cdef const int32_t *_refined

    def __cinit__(self, str instruction_set, int threads, *, bint same_sums):
        if instruction_set not in instruction_sets():
            raise ValueError(f"There are no kernels for {instruction_set}.")
        self._isa = lib.dm_supported_isa(supported_instruction_sets().index(instruction_set))
        self._threads = threads
        self._sum_lanes = lib.DM_MOST_LANES if same_sums else self._isa.lanes
        self._owned = []
        self._quantized = {}
        with nogil:  # This waits for any pass that is running, and the event loop must not wait with it.
            self._pool = lib.dm_new_pool(threads)
        if not self._pool:
            raise MemoryError(f"Cannot start {threads} threads.")

    def __dealloc__(self):
        lib.dm_free_pool(self._pool)
        PyMem_Free(self._ops)

    def __len__(self):
        return self._count

    @property
    def lanes(self):
        return self._isa.lanes

    cdef lib.dm_op *_add(self, lib.dm_kind kind, Rows source, Rows out, object other=None) except NULL:
        cdef lib.dm_op *ops = <lib.dm_op *>PyMem_Realloc(self._ops, (self._count + 1) * sizeof(lib.dm_op))
        if not ops:
            raise MemoryError
        self._ops = ops
        cdef lib.dm_op *op = &ops[self._count]
        self._count += 1
        self._owned.append((source, out, other))
        memset(op, 0, sizeof(lib.dm_op))
        op.kind = kind
        op.source = source.c
        op.out = out.c
        op.sum_lanes = self._sum_lanes
        op.threads = self._threads
        op.multiplier = 1
        return op

    def refine(self, marks):
        self._owned.append(marks)
        self._refined = _integers(marks)

    def embed(self, Matrix table not None, Rows out not None, float multiplier=1):
        cdef lib.dm_op *op = self._add(lib.DM_EMBED, out, out, table)
        op.weight = table.c
        op.multiplier = multiplier

    def select(self, Rows source not None, Rows out not None):
        self._add(lib.DM_SELECT, source, out)

    def rms_norm(self, Rows source not None, scale, float epsilon, Rows out not None, int group=0, bint add=False,
                 float multiplier=1):
        cdef lib.dm_op *op = self._add(lib.DM_NORM_ADD if add else lib.DM_NORM, source, out, scale)
        op.scale, op.epsilon, op.group, op.multiplier = _floats(scale), epsilon, group, multiplier

    def layer_norm(self, Rows source not None, scale, shift, float epsilon, Rows out not None):
        cdef lib.dm_op *op = self._add(lib.DM_LAYER_NORM, source, out, (scale, shift))
        op.scale, op.shift, op.epsilon = _floats(scale), _floats(shift), epsilon

    def add_lookup(self, Rows table not None, indexes, Rows out not None):
        self._add(lib.DM_ADD_LOOKUP, table, out, indexes).indexes = _integers(indexes)

    def mean(self, Rows source not None, Rows out not None):
        self._add(lib.DM_MEAN, source, out)

    def gate(self, Rows source not None, Rows gate not None, activation, Rows out not None):
        cdef lib.dm_op *op = self._add(lib.DM_GATE, source, out, gate)
        op.gate, op.activation = gate.c, _activation(activation)

    def linear(self, Rows source not None, Matrix weight not None, Rows out not None, *, bint add=False,
               float multiplier=1, activation=None, float cap=0):
        cdef lib.dm_op *op = self._linear(source, weight, out, add, activation, None)
        op.multiplier, op.cap = multiplier, cap

    def activated_linear(self, Rows source not None, Matrix weight not None, activation, Rows out not None):
        self._linear(source, weight, out, False, None, None).activation = _activation(activation)

    def route(self, Rows logits not None, Routing routing not None, Rows source not None, Rows pairs not None):
        for kind in (lib.DM_CHOOSE, lib.DM_ROUTE):
            self._add(kind, logits, logits, routing).routing = routing.c
        routing.source, routing.pairs = source, pairs

    def expert_linear(self, Rows source not None, experts, Routing routing not None, Rows out not None,
                      activation=None):
        if len(experts) != routing.c.experts:
            raise ValueError("Every expert needs a matrix.")
        table = bytearray(len(experts) * sizeof(lib.dm_weight))
        cdef lib.dm_weight *weights = <lib.dm_weight *><char *>table
        for index, matrix in enumerate(experts):
            weights[index] = (<Matrix?>matrix).c
        self._owned.append((table, experts))
        # Quantizing reads each pair's row in place, so only float weights need the copies.
        if source is routing.pairs and not lib.DM_FORMATS[<int>weights[0].type].span:
            self._add(lib.DM_DISPATCH, routing.source, source).routing = routing.c
            routing.pairs = None
        cdef lib.dm_op *op = self._linear(source, experts[0], out, False, activation, routing)
        op.weight.panels = NULL
        op.experts = weights

    def combine(self, Rows pairs not None, Routing routing not None, Rows out not None, bint add, float multiplier):
        cdef lib.dm_op *op = self._add(lib.DM_COMBINE_ADD if add else lib.DM_COMBINE, pairs, out)
        op.routing = routing.c
        op.multiplier = multiplier

    cdef lib.dm_op *_linear(self, Rows source, Matrix weight, Rows out, bint add, activation,
                            Routing routing) except NULL:
        cdef bint is_quantized = lib.DM_FORMATS[<int>weight.c.type].span
        if is_quantized:
            self._quantize(source, weight, routing)
        cdef lib.dm_op *op = self._add(lib.DM_LINEAR_ADD if add else lib.DM_LINEAR, source, out, weight)
        if activation is not None:
            op.kind, op.activation = lib.DM_LINEAR_GATED, _activation(activation)
        op.weight = weight.c
        if is_quantized:
            previous = op - 1
            op.quantized, op.refined, op.residuals = previous.quantized, previous.refined, previous.residuals
        if routing is not None:
            op.routing = routing.c
        return op

    cdef int _quantize(self, Rows source, Matrix weight, Routing routing) except -1:
        """Appends an operation that quantizes `source` for `weight`'s type.

        None is needed if the previous operation already used the same source quantized for that type.
        """
        cdef lib.dm_op *op = &self._ops[self._count - 1] if self._count else NULL
        if op and op.quantized and op.source.data == source.c.data and op.weight.type == weight.c.type:
            return 0
        size = len(source.array) * (weight.c.inputs // lib.DM_GROUP) * lib.DM_MOST_GROUP_BYTES
        op = self._add(lib.DM_QUANTIZE, source, source)
        op.weight = lib.dm_weight(NULL, NULL, 0, weight.c.inputs, weight.c.type, NULL)
        op.quantized = self._buffer("quantized", size)
        if self._refined and routing is None:
            op.refined, op.residuals = self._refined, self._buffer("residuals", size)
        if routing is not None:
            op.routing = routing.c
            if source is routing.pairs:
                op.source, op.dispatches = routing.source.c, True
        return 0

    cdef char *_buffer(self, str role, size_t size) except NULL:
        if (role, size) not in self._quantized:
            self._quantized[role, size] = bytearray(size)
        return self._quantized[role, size]

    def attention(self, Rows qkv not None, Rows out not None, *, int plan, cache, rotations, query_scales, int heads,
                  int window, query_norm, key_norm, value_norm, sinks, bint reads_only, float epsilon,
                  bint bidirectional=False):
        if not 0 <= plan < lib.DM_MAX_PLANS:
            raise ValueError("The model has too many kinds of attention layer.")
        cdef uint8_t[:, :, :] pages = cache.view("uint8")
        cdef const float[:, ::1] table = rotations
        cdef int head_dim = table.shape[1]
        cdef lib.dm_op *op
        if pages.shape[2] != head_page_bytes(head_dim, cache.itemsize):
            raise ValueError("The cache's pages do not have the size of head_page_bytes.")
        self._shapes[plan] = lib.dm_attention(
            <char *>&pages[0, 0, 0], pages.strides[0], cache.itemsize, heads, cache.shape[1], head_dim,
            lib.dm_value_dim(head_dim), window, &table[0, 0], _floats(query_scales),
            _floats(query_norm), _floats(key_norm), _floats(value_norm), _floats(sinks), reads_only, plan,
            bidirectional,
        )
        for kind in (lib.DM_MOVE, lib.DM_ROTATE, lib.DM_ATTEND, lib.DM_MERGE):
            op = self._add(kind, qkv, out, (cache, rotations, query_scales, query_norm, key_norm, value_norm, sinks))
            op.attention, op.epsilon = self._shapes[plan], epsilon

    def convolve(self, Rows source not None, Rows out not None, *, states, nodes, int taps, weights, bias, activation):
        cdef lib.dm_op *op
        for kind in (lib.DM_REPLAY_CONVOLUTION, lib.DM_CONVOLVE):
            op = self._add(kind, source, out, (states, nodes, weights, bias))
            op.recurrence, op.activation = _recurrence(states, nodes, weights, bias), _activation(activation)
            op.recurrence.taps = taps

    def gated_delta(self, Rows qkv not None, Rows gates not None, Rows out not None, *, states, nodes, heads, dims,
                    bint tiled, decay_rates, step_bias):
        cdef lib.dm_op *op
        for kind in (lib.DM_REPLAY_DELTA, lib.DM_DELTA):
            op = self._add(kind, qkv, out, (gates, states, nodes, decay_rates, step_bias))
            op.gate, op.recurrence = gates.c, _recurrence(states, nodes, decay_rates, step_bias)
            op.recurrence.key_heads, op.recurrence.value_heads = heads
            op.recurrence.key_dim, op.recurrence.value_dim = dims
            op.recurrence.tiled = tiled

    cdef int _plan(self, lib.dm_step *step, batch, views, int threads) except -1:
        """Fills in `step`, which must be given to `_free_plans` afterwards, even if this raises."""
        cdef lib.dm_batch seen
        cdef int plan
        memset(step, 0, sizeof(lib.dm_step))
        step.batch = _batch(batch)
        for plan, view in enumerate(views):
            seen = step.batch if view is batch else _batch(view)
            if lib.dm_make_plan(&step.plans[plan], &seen, &self._shapes[plan], threads):
                raise MemoryError
        return 0

    def chosen_experts(self, int rows):
        cdef int width = 0, first = 0, index, pair, group = 0
        cdef const lib.dm_routing *routing
        cdef int32_t pair_row
        cdef list routes = []
        for index in range(self._count):
            if self._ops[index].kind == lib.DM_ROUTE and not self._ops[index].source.outputs_only:
                routes.append(index)
                width += self._ops[index].routing.experts
        chosen = bytearray(rows * width)
        cdef char *marks = chosen
        for index in routes:
            routing = &self._ops[index].routing
            for pair in range(rows * routing.active):
                # A row's pairs are in the order of their experts, as the groups are.
                group, pair_row = group if pair % routing.active else 0, routing.pairs[pair]
                while group + 1 < routing.group_count[0] and routing.groups[group + 1].first <= pair_row:
                    group += 1
                marks[<size_t>(pair // routing.active) * width + first + routing.groups[group].expert] = 1
            first += routing.experts
        return chosen

    def run(self, batch, int first, int end, views=()):
        cdef lib.dm_step step
        cdef int failed
        try:
            self._plan(&step, batch, views, self._threads)
            with nogil:
                failed = lib.dm_run(self._pool, self._isa, self._ops + first, end - first, &step)
        finally:
            _free_plans(&step)
        if failed:
            raise MemoryError

    def time_tasks(self, batch, views, int threads):
        cdef lib.dm_step step
        cdef lib.dm_op op
        cdef int index, task
        room = bytearray(lib.DM_SCRATCH_BYTES + 64)
        cdef char *scratch = <char *>room
        scratch += -<size_t>scratch % 64
        timed = []
        try:
            self._plan(&step, batch, views, threads)
            for index in range(self._count):
                op = self._ops[index]
                op.threads = threads
                marks = [perf_counter()]
                for task in range(self._isa.count_tasks(&op, &step)):
                    self._isa.run_task(&op, &step, task, NULL, scratch)
                    marks.append(perf_counter())
                timed.append((_describe(&op), marks))
        finally:
            _free_plans(&step)
        return timed
