"""The engine's step: schedule, draft, forward, verify, commit."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import structlog

from draftmesh.errors import DraftmeshError, context_overflow
from draftmesh.services.worker.core_share import CoreShare
from draftmesh.services.worker.draft.draft_model import open_draft_model
from draftmesh.services.worker.draft.expert_cost import ExpertCost
from draftmesh.services.worker.draft.proposers import DraftModel, MtpProposer, Proposer
from draftmesh.services.worker.draft.published_heads import PublishedHead
from draftmesh.services.worker.draft.speculator import Speculator
from draftmesh.services.worker.draft.step_cost import StepCost, measure_step_cost
from draftmesh.services.worker.draft.trained_head import HeadProposer
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.engine.disk.cache import DiskCache
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.prefill_budget import PrefillBudget
from draftmesh.services.worker.engine.remembered_cost import COSTS_FOLDER, remembered_cost
from draftmesh.services.worker.engine.scheduler import Chunk, Scheduler
from draftmesh.services.worker.engine.snapshot_pool import SnapshotPool
from draftmesh.services.worker.engine.verifier import score_prompt, verify
from draftmesh.services.worker.metrics import StepCounts
from draftmesh.services.worker.runners.base import DeviceSampling, Runner
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.runners.select import load_draft_model, load_model
from draftmesh.services.worker.sampling.grammar import GrammarCompiler
from draftmesh.services.worker.sampling.processors import load_processors
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.training.recorder import Recorder
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.wire import PROTOCOL, Failure, Frame, GenerateRequest, Step

log = structlog.get_logger()


class Engine:
    """The worker's step loop. Only `admit` may be called from another thread than the engine's own."""

    def __init__(
        self,
        runner: Runner,
        speculator: Speculator,
        grammars: GrammarCompiler,
        end_tokens: frozenset[int],
        settings: EngineSettings,
        budget: PrefillBudget | None = None,
        suppressed_tokens: frozenset[int] = frozenset(),
    ) -> None:
        self.runner = runner
        self.speculator = speculator
        capacity = runner.capacity
        sizes = self.sizes = settings.batch(runner.default_batch)
        needs_snapshots = capacity.states or capacity.window
        self.pool = (
            SnapshotPool(capacity, sizes.tokens) if needs_snapshots else PagePool(capacity.pages, capacity.prefix_pages)
        )
        self.scheduler = Scheduler(self.pool, max_batch_tokens=sizes.tokens, max_running=sizes.sequences, budget=budget)
        self.counts = StepCounts()
        self.recorder: Recorder | None = None
        """If set, it copies verified rows to train a head on."""
        self.disk: DiskCache | None = None
        self.in_forward = False
        self.sampling: Sequence | None = None
        """The sequence whose sampler is running. If the engine hangs, this request's logit processor is the suspect."""
        self._budget = budget
        self._is_ahead = False
        self._threads = 0
        self._grammars = grammars
        self._end_tokens = end_tokens
        self._suppressed_tokens = frozenset(token for token in suppressed_tokens if 0 <= token < runner.vocab_size)
        self._processors = load_processors(settings.allow_processor)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting or (self.disk and self.disk.is_busy))

    @property
    def has_only_background(self) -> bool:
        return self.scheduler.has_only_background and not (self.disk and self.disk.is_busy)

    @property
    def waiting(self) -> int:
        """How many requests wait for a slot or for the disk."""
        return len(self.scheduler.waiting) + (len(self.disk.restorer.wishes) if self.disk else 0)

    def use_disk(self, shelf: Shelf, threads: int) -> None:
        self.disk = DiskCache(shelf, self.pool, self.scheduler, self._budget, self.counts.disk, threads)

    def close(self) -> None:
        """Finishes the writes to disk, within a bound."""
        if self.disk:
            for sequence in (*self.scheduler.running, *self.scheduler.waiting):
                self.disk.end(sequence)
            self._run_moves()
            self.disk.close()

    def admit(self, request: GenerateRequest, emit: Callable[[Frame], None]) -> Sequence:
        """Prepares a request for `add`, or refuses it.

        Compiling a grammar and searching the disk can be slow, so this runs off the engine's thread.
        """
        self._check(request)
        if not request.max_tokens:
            request = msgspec.structs.replace(request, speculation=False)
        grammar = self._grammars.start(request.grammar, request.output_ids, request.scope) if request.grammar else None
        sampler = Sampler(request, self._end_tokens, self._processors, grammar, self._suppressed_tokens)
        sequence = Sequence(request, sampler, emit, grammar)
        if self.disk:
            self.disk.look_up(sequence)
        return sequence

    def _check(self, request: GenerateRequest) -> None:
        """Refuses an invalid request. The kernels do no bounds checks, so every token id must be checked here."""
        if request.min_protocol > PROTOCOL:
            raise DraftmeshError("This worker is too old for the request; upgrade it.", status=503)
        limit, length = self.runner.capacity.max_model_len, len(request.prompt_ids) + request.max_tokens
        if length > limit:
            raise context_overflow(limit, f"the prompt and max_tokens come to {length}")
        for param, ids in (
            ("prompt", request.prompt_ids + request.output_ids + request.prediction_ids + request.quoted_ids),
            ("stop_token_ids", request.stop_token_ids),
            ("logit_bias", list(request.sampling.logit_bias)),
        ):
            if ids and (min(ids) < 0 or max(ids) >= self.runner.vocab_size):
                raise DraftmeshError(f"Token ids must lie between 0 and {self.runner.vocab_size - 1}.", param=param)
        if request.output_ids and len(request.output_ids) >= request.max_tokens:
            raise DraftmeshError("The request to resume has already reached max_tokens.")

    def add(self, sequence: Sequence) -> None:
        if self.recorder:
            self.recorder.open(sequence)
        if not (self.disk and self.disk.take(sequence)):
            self.scheduler.waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """Frees everything that a sequence holds. Ending a sequence twice does no harm."""
        if self.disk:
            self.disk.end(sequence)
        self.scheduler.remove(sequence)
        self.speculator.close(sequence)
        if self.recorder:
            self.recorder.close(sequence)

    def flush(self) -> None:
        """Empties the caches in memory. The caller erases the disk first, which need not hold up this thread."""
        if self.disk:
            self.disk.restorer.flush()
        self.pool.flush()
        self.speculator.flush()

    def use_threads(self, threads: int) -> None:
        """Says how many threads the next steps have. The first call gives those with which the costs were measured."""
        before, self._threads = self._threads or threads, threads
        if threads != before:
            self.runner.use_threads(threads)
            for cost in filter(None, (self.speculator.cost, *self.speculator.model_budget.costs)):
                cost.change_threads(before, threads)

    def step(self) -> None:
        """Runs one step.

        A failure ends the running requests, and is raised only if the device is lost. The worker then exits, and the
        gateway retries its requests on another.
        """
        try:
            self._step()
        except Exception:
            log.exception("step failed")
            self.runner.check_device()
            self.counts.failures += 1
            self.in_forward = False
            self.pool.new_batch(0)  # Making a batch discards the pending cache moves.
            self.pool.flush()  # The newest cached pages may be half written.
            if self.disk:
                self.disk.restorer.flush()
            for sequence in list(self.scheduler.running):
                self.end(sequence)
                sequence.emit(Failure("The worker failed; its log has the cause."))

    def _step(self) -> None:
        counts = self.counts
        started = counts.lap_started = time.perf_counter()
        if self.disk:
            self.disk.restorer.advance(self._run_moves)
        chunks = self.scheduler.schedule()
        if self.disk and not chunks:
            self._run_moves()
            self.disk.restorer.wait()
            return
        generating = [chunk.sequence for chunk in chunks if chunk.final]
        contexts = [len(sequence.tokens) for sequence in generating]
        decoding = [len(chunk.sequence.tokens) for chunk in chunks if chunk.sequence.is_decoding]
        rows = sum(chunk.size for chunk in chunks)
        counts.lap("schedule", time.perf_counter())
        self._settle_cache()
        drafted = self.speculator.draft(generating, rows - len(generating), self.scheduler.spare_rows)
        counts.lap("draft", time.perf_counter())
        counts.proposer_passes = self.speculator.model_budget.passes
        counts.proposer_s += self.speculator.proposer_s
        trees = {sequence: self._fit(sequence, tree) for sequence, tree in zip(generating, drafted, strict=True)}
        self.scheduler.charge(trees)
        batch = self._batch(chunks, trees)
        counts.lap("schedule", time.perf_counter())

        self.in_forward = True
        output = self.runner.run(batch, lambda index: _device_sampling(chunks[index].sequence, trees))
        self.in_forward = False
        counts.lap("forward", time.perf_counter())
        if self.disk:
            self.disk.settled()
        if expert_cost := self.speculator.expert_cost:
            expert_cost.learn([chunk.sequence for chunk in chunks], batch)

        for index, chunk in enumerate(chunks):
            # Emit now: if a later chunk raises, only the running requests get a failure.
            for frame in self._advance(chunk, trees.get(chunk.sequence, Tree()), batch, output, index):
                chunk.sequence.emit(frame)
            if self.disk:
                self.disk.note(chunk.sequence)
        # A step that leaves its pass pending pushes that time into the next step, so neither step is timed.
        was_ahead, self._is_ahead = self._is_ahead, output.is_pending
        is_timed = not (was_ahead or self._is_ahead)
        if is_timed and rows == len(generating):
            self.speculator.observe(contexts, list(trees.values()), time.perf_counter() - started)
        elif is_timed and self._budget:
            self._budget.observe(decoding, self.scheduler.planned_prefill_s, time.perf_counter() - started)
        counts.count_step(prefill=rows - len(generating), decode=len(generating), draft=sum(map(len, trees.values())))
        counts.lap("commit", time.perf_counter())

    def _settle_cache(self) -> None:
        """Moves the last step's accepted nodes into place ahead of the next pass, if a proposer reads their keys."""
        if any(proposer.reads_served_cache for proposer in self.speculator.proposers):
            self._run_moves()

    def _run_moves(self) -> None:
        batch = self.pool.new_batch(0)
        if batch.has_moves:
            self.runner.run(batch)
        if self.disk:
            self.disk.settled()

    def _fit(self, sequence: Sequence, tree: Tree) -> Tree:
        """Allocates pages for a draft tree.

        If too few are free, the tree is cut, so a draft never causes a preemption.
        """
        # A tokenizer may have more tokens than the model has rows, and the kernels trust every id.
        known = next(
            (node for node, token in enumerate(tree.tokens) if not 0 <= token < self.runner.vocab_size), len(tree)
        )
        tree = tree.best(min(known, self.pool.room(sequence) - len(sequence.tokens)))
        self.pool.resize(sequence, len(sequence.tokens) + len(tree))
        return tree

    def _batch(self, chunks: list[Chunk], trees: dict[Sequence, Tree]) -> Batch:
        batch = self.pool.new_batch(max(len(chunk.sequence.pages) for chunk in chunks))
        for chunk in chunks:
            sequence = chunk.sequence
            trunk = sequence.tokens[sequence.cached : sequence.cached + chunk.size]
            tree = trees.get(sequence, Tree())
            outputs = chunk.outputs + len(tree)
            batch.add(
                sequence.pages,
                sequence.cached,
                trunk,
                tree.tokens,
                tree.parents,
                outputs=outputs,
                window_pages=sequence.window_pages,
                state=sequence.state or 0,
            )
        return batch

    def _advance(self, chunk: Chunk, tree: Tree, batch: Batch, output: StepOutput, index: int) -> list[Frame]:
        """Verifies and commits `chunk`, which is sequence number `index` of the batch."""
        sequence, rows = chunk.sequence, output.sequences[index]
        first_node_row = batch.starts[index] + chunk.size
        position, trunk = sequence.cached, range(batch.starts[index], first_node_row)
        sequence.cached += chunk.size
        step = Step(tokens=[], sources=[], drafted=tree.sources)
        self.sampling = sequence
        try:
            score_prompt(sequence, rows)
            if not chunk.final:
                self.speculator.note_rows(sequence, position, output, list(trunk), sampled=False)
                self._record(sequence, batch, output, index, tree, [])
                self.pool.share(sequence)
                return []
            rows = rows.from_row(chunk.outputs - 1)  # The root of the tree comes first, and then its nodes.
            path = verify(sequence, tree, rows, step)
        except DraftmeshError as error:
            self.end(sequence)
            failure = Failure(str(error), error.status, error.param)
            # Without a draft, the tokens before the fault would have been sent already, so they are sent now.
            return [step, failure] if step.tokens else [failure]
        finally:
            self.sampling = None
            self.counts.lap("verify", time.perf_counter())
            self.counts.output_tokens += len(step.tokens)
        if not step.finish_reason:
            self.speculator.note_rows(sequence, position, output, [*trunk, *(first_node_row + node for node in path)])
        self._record(sequence, batch, output, index, tree, path)
        self.pool.keep(sequence, path, batch.first_nodes[index])
        self.speculator.accept(sequence, tree, rows, step, len(path))
        if step.finish_reason:
            self.end(sequence)
        self.counts.lap("commit", time.perf_counter())
        return [step]

    def _record(
        self, sequence: Sequence, batch: Batch, output: StepOutput, index: int, tree: Tree, path: list[int]
    ) -> None:
        if self.recorder:
            self.recorder.note(sequence, batch, output, index, tree.sources, path)


def _device_sampling(sequence: Sequence, trees: dict[Sequence, Tree]) -> DeviceSampling | None:
    if sequence.sampler.needs_logits:
        return None
    tree = trees.get(sequence)  # A chunk that does not end its prompt has no tree, and no row to sample.
    return DeviceSampling(sequence.request, None if tree is None else sequence.sampler.edits([[], *tree.paths()]))


def load_engine(
    files: ModelFiles, settings: EngineSettings, cores: CoreShare | None = None, data_path: Path | None = None
) -> Engine:
    """With `cores`, passes are timed on the worker's share of the cores. With `data_path`, their times are kept."""
    # Reading these may refuse the model, so it is done before loading.
    end_tokens, suppressed = files.end_token_ids, files.suppressed_token_ids
    proposers: list[Proposer] = []
    # The draft model loads first, because on a GPU the served model's cache takes all remaining memory.
    draft = open_draft_model(settings.draft_model, files, settings) if settings.draft_model else None
    published = PublishedHead(draft, files) if draft and draft.head_kind else None
    if draft and not published:
        proposers.append(DraftModel(load_draft_model(draft, settings)))
    runner = load_model(files, settings, published.hidden_layers if published else ())
    if published:
        proposers.append(published.load(runner, settings.for_proposer()))
    if runner.mtp_head:
        proposers.append(MtpProposer(runner.mtp_head, runner.vocab_size))
    if runner.head_layers and settings.takes_guesses:
        proposers.append(HeadProposer(runner.head_layers))
    if cores and not runner.is_on_cpu:
        cores.close()
    if (threads := cores.claim() if cores else settings.thread_count) < settings.thread_count:
        runner.use_threads(threads)
    cost = None if settings.fixed_draft else _step_cost(runner, files, replace(settings, threads=threads), data_path)
    expert_cost = ExpertCost(runner, cost) if cost and runner.expert_share and settings.draft_tokens else None
    speculator = Speculator(new_drafter(settings), settings.draft_tokens, cost, proposers, expert_cost)
    if cores:
        cores.leave()
    grammars = GrammarCompiler(files, runner.vocab_size, end_tokens)
    budget = PrefillBudget(cost) if cost else None
    engine = Engine(runner, speculator, grammars, end_tokens, settings, budget, suppressed)
    engine.use_threads(threads)
    return engine


def _step_cost(runner: Runner, files: ModelFiles, settings: EngineSettings, data_path: Path | None) -> StepCost:
    rows, capacity = settings.batch(runner.default_batch).tokens, runner.capacity
    measure = partial(measure_step_cost, runner, rows)
    # A GPU measures quickly, and a very short context would limit the sizes that are timed.
    if not (data_path and runner.is_on_cpu) or capacity.max_model_len < 2 * rows:
        return measure()
    key = files.path.resolve(), runner.fingerprint, settings.instruction_set, settings.thread_count, rows
    return remembered_cost(runner, measure, data_path / COSTS_FOLDER, key)
