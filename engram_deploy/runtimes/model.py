"""A loaded bundle."""

import dataclasses
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, Self, Unpack

import numpy as np

from engram_deploy.bundle import Bundle, PathLike, read_whole
from engram_deploy.bundle.hub import locate_bundle
from engram_deploy.bundle.manifest import MAX_LENGTH
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.errors import InputError, listing
from engram_deploy.models.spec import DecoderSpec
from engram_deploy.options import BackendName
from engram_deploy.progress import progress
from engram_deploy.runtimes.backends.base import Backend
from engram_deploy.runtimes.backends.selection import choose_backend
from engram_deploy.runtimes.batching import Output, Row
from engram_deploy.runtimes.decoding.batch import Batch
from engram_deploy.runtimes.decoding.cache import Cache
from engram_deploy.runtimes.decoding.generation import run_together
from engram_deploy.runtimes.decoding.request import Request
from engram_deploy.runtimes.decoding.runtime import DecoderRuntime
from engram_deploy.runtimes.decoding.scheduler import Scheduler
from engram_deploy.runtimes.decoding.sequence import Sequence
from engram_deploy.runtimes.decoding.settings import Options, checked_settings
from engram_deploy.runtimes.encoder import EncoderRuntime
from engram_deploy.runtimes.inputs import Rows, checked_ids, checked_prompts, whole_number
from engram_deploy.runtimes.self_check import check_backend, warn_if_unverified
from engram_deploy.runtimes.text import open_codec, required
from engram_deploy.runtimes.text.chat import Messages, render_chat
from engram_deploy.runtimes.text.codec import Codec
from engram_deploy.runtimes.text.streaming import TextStream

MAX_ROWS = 1 << 16
MAX_THREADS = MAX_BATCH = 1024
MAX_KEPT_PREFIXES = 128  # each new request is compared with them all


def load(
    bundle: PathLike,
    backend: BackendName = "auto",
    threads: int | None = None,
    device: int = 0,
    *,
    max_batch: int | None = None,
    prefix_cache_mb: int | None = None,
    share_weights: bool = False,
    self_check: bool = True,
) -> "Model":
    """Opens a bundle for inference, after checking its files. It does not import torch.

    Args:
        bundle: A folder, or a Hugging Face id as "owner/name" or "owner/name@revision".
        backend: "cpu", "cuda" or "tensorrt". "auto" takes the first that works of TensorRT, CUDA
            and the CPU.
        threads: The number of CPU threads. It defaults to one for each usable physical core.
        device: The index of the GPU.
        max_batch: How many requests generate at once, up to 1,024. It defaults to 32, or to a
            TensorRT engine's limit if that is lower.
        prefix_cache_mb: The memory, in MiB, in which finished requests are cached for later prompts
            that start the same way. See docs/generating.md#the-scheduler.
        share_weights: On a CPU, keep one copy of the dense weights for all the processes that load
            this bundle with this option. See docs/running.md#several-processes.
        self_check: Whether a GPU backend must first show that it runs this bundle correctly. A pass
            is remembered. See docs/gpu.md#the-self-check.

    Returns:
        A `Model`. Close it, or use it in a `with` block, to free its memory.

    Raises:
        BundleError: The bundle is missing, damaged, or in a newer format than this release reads.
        BackendError: The backend is unavailable, cannot run this bundle, or fails its self-check.
        InputError: An option is invalid.

    Example:
        with ed.load("bundle", backend="cpu", threads=2) as model:
            print(model.backend, model.max_length)
    """
    changes = {}
    if max_batch is not None:
        changes["max_batch"] = whole_number(max_batch, "max_batch", 1, MAX_BATCH)
    if prefix_cache_mb is not None:
        changes["spare_bytes"] = whole_number(prefix_cache_mb, "prefix_cache_mb", 0) << 20
        changes["spare_rows"] = MAX_KEPT_PREFIXES

    def checked(opened: Bundle) -> Model:
        opened.check_digests()
        with ExitStack() as on_failure:
            model = open_model(opened, backend, threads, device, share_weights, **changes)
            on_failure.callback(model.close)
            if self_check:
                check_on_first_use(model)
            on_failure.pop_all()
        return model

    folder = locate_bundle(bundle)
    with progress("Loading the model"):
        model = read_whole(folder, checked, Model.close)
    warn_if_unverified(model.bundle)
    return model


def check_on_first_use(model: "Model") -> None:
    """For this package's use: raises BackendError unless a GPU backend passes its self-check."""
    step = model.limits.max_step  # which decides the probe's length
    check_backend(model, lambda: open_model(model.bundle, "cpu", None, 0, max_step=step))


def open_model(
    bundle: Bundle,
    name: BackendName,
    threads: int | None,
    device: int,
    share_weights: bool = False,
    **limits: Any,
) -> "Model":
    """For this package's use: `load` without its checks on the files."""
    if threads is not None:
        threads = whole_number(threads, "threads", 1, MAX_THREADS)
    device = whole_number(device, "device", 0)
    backend, reason = choose_backend(bundle, name, threads, device, share_weights)
    with ExitStack() as on_failure:
        on_failure.callback(backend.close)
        backend.limits.check(limits.get("max_batch", 1), 1)
        on_failure.pop_all()
    backend.limits = dataclasses.replace(backend.limits, **limits)
    return Model(bundle, backend, reason)


class Model:
    """A loaded bundle, as `load` returns it. Any number of threads may share it.

    Token ids may be lists, NumPy arrays or tensors. `logits`, `outputs` and `outputs_at` run any
    model. `generate`, `stream`, `submit`, `submit_all` and `batch` need a causal decoder, and raise
    `InputError` for any other model. A closed model raises `InputError` if it is run.

    For this package's use: `graph_name`, `ports`, `tails`, `identity`, `limits`, `codec`.
    For this package's use: `speculates`, `rows_at_once`.

    Attributes:
        bundle: A description of the bundle, with its `path`, `size` and `manifest`.
        backend: The backend in use: "cpu", "cuda" or "tensorrt".
        backend_reason: Why that backend was chosen, and what ruled out a faster one.
        vocab_size: The number of token ids.
        max_length: The context length, in tokens.
        stop_ids: The ids that end generation by default.
    """

    def __init__(self, bundle: Bundle, backend: Backend, backend_reason: str) -> None:
        self.bundle = bundle
        self.backend, self.backend_reason = backend.name, backend_reason
        self.graph_name, self.ports, self.limits = backend.graph_name, backend.ports, backend.limits
        self.tails, self.identity = backend.tails, backend.identity
        model, options = bundle.manifest.model, bundle.manifest.options
        self.vocab_size, self.max_length = model.vocab_size, options.max_length
        self.stop_ids = bundle.manifest.text.stop_ids
        self.speculates = options.exact  # whether `generate` guesses ahead by default
        self.rows_at_once = backend.limits.rows_at_once
        self.codec = open_codec(bundle)  # now: a later export may replace the folder
        self._backend = backend
        self._runtime: DecoderRuntime | EncoderRuntime | None = (
            DecoderRuntime(bundle, model, backend)
            if model.kind == "decoder"
            else EncoderRuntime(bundle, model, backend)
        )
        self._calls, self._idle = 0, threading.Condition()

    def __repr__(self) -> str:
        return f"<Model {str(self.bundle.path)!r} on {self.backend}. {self.backend_reason}>"

    @property
    def spec(self) -> DecoderSpec:
        """For this package's use: a decoder's architecture."""
        with self._running() as runtime:
            return runtime.decoder().spec

    def logits(self, input_ids: Rows = None, **inputs: Any) -> np.ndarray:
        """Runs one forward pass, and keeps no state.

        Args:
            input_ids: Token ids of shape `[B, T]`.
            **inputs: An encoder's other inputs by name, such as `attention_mask`.

        Returns:
            The logits, as a NumPy array. A language model's have the shape `[B, T, vocab]`.

        Raises:
            InputError: An input is invalid or longer than the context, or the model has no logits.
            BackendError: The backend failed, or an activation overflowed.
        """
        return self.outputs(input_ids, names=[LOGITS], **inputs)[LOGITS]

    def outputs(
        self, input_ids: Rows = None, *, names: Iterable[str] | None = None, **inputs: Any
    ) -> dict[str, np.ndarray]:
        """Like `logits`, but returns any of the model's outputs. A decoder has only "logits".

        Args:
            input_ids: Token ids of shape `[B, T]`.
            names: The outputs to return. It defaults to all of them.
            **inputs: An encoder's other inputs by name, such as `attention_mask`.

        Returns:
            A dict of NumPy arrays, by output name.

        Raises:
            InputError: An input is invalid, or the model has no output of that name.
        """
        return self.outputs_at(None, input_ids, names=names, **inputs)

    def outputs_at(
        self,
        positions: range | None,
        /,
        input_ids: Rows = None,
        *,
        names: Iterable[str] | None = None,
        **inputs: Any,
    ) -> dict[str, np.ndarray]:
        """Like `outputs`, but for some positions only. An encoder skips the work for the others.

        Args:
            positions: A range of consecutive token positions, or None for all.
            input_ids: As in `outputs`.
            names: As in `outputs`.
            **inputs: As in `outputs`.

        Returns:
            A dict of NumPy arrays, in which each per-token output covers only `positions`.

        Raises:
            InputError: The positions lie outside the input, or as in `outputs`.

        Example:
            with ed.load("bundle") as model:
                third = model.outputs_at(range(2, 3), [[0, 1, 2, 3]])["logits"]
                assert third.shape == (1, 1, model.vocab_size)
        """
        with self._running() as runtime:
            known = runtime.output_names
            wanted = known if names is None else [names] if isinstance(names, str) else list(names)
            if unknown := [name for name in wanted if name not in known]:
                raise InputError(
                    f"This bundle has no output {listing(unknown)}. "
                    f"`outputs` gives {listing(known)}."
                )
            return runtime.outputs(input_ids, inputs, wanted, positions)

    def batch(self, rows: int = 1, max_length: int | None = None) -> Batch:
        """Allocates a cache for sequences that you feed yourself, to write your own decoding loop.

        Args:
            rows: The number of sequences.
            max_length: The most tokens that each can hold. It defaults to the context length.

        Returns:
            An empty `Batch`.

        Raises:
            InputError: A size is out of range.
            BackendError: The cache does not fit in memory.
        """
        self.check_causal()
        length = self.max_length if max_length is None else max_length
        return self.open_batch(
            whole_number(rows, "The number of rows", 1, MAX_ROWS),
            whole_number(length, "max_length", 1, self.max_length),
        )

    def submit(
        self, prompt: Rows, max_new_tokens: int | None = None, **options: Unpack[Options]
    ) -> Request:
        """Starts generating from one prompt in the background, and returns at once.

        Requests from all threads are batched together. Decoding is greedy unless `temperature`,
        `top_k`, `top_p`, `min_p` or `seed` is set.

        Args:
            prompt: The prompt's token ids.
            max_new_tokens: The most tokens to generate. It defaults to 128, or to what the context
                has room for if that is less.
            **options: Sampling and stopping options, such as `temperature`, `stop` and `logprobs`.
                See docs/generating.md#options for all of them.

        Returns:
            A `Request`, which streams the tokens and reports any error in generating them.

        Raises:
            InputError: The prompt or an option is invalid, or the tokens do not fit in the context.
            TypeError: There is no option of that name.

        Example:
            with ed.load("bundle") as model:
                request = model.submit(model.encode("ACGT"), 64, temperature=0.8, stop=["TAG"])
                for piece in request:
                    print(piece.text, end="")
                print(request.result().finish_reason)
        """
        return self.submit_all([prompt], max_new_tokens, **options)[0]

    def submit_all(
        self, prompts: Rows, max_new_tokens: int | None = None, **options: Unpack[Options]
    ) -> list[Request]:
        """Like `submit`, but for several prompts. Copies of a prompt get different samples.

        Args:
            prompts: A list of token ids for each prompt. Their lengths may differ.
            max_new_tokens: As in `submit`.
            **options: As in `submit`.

        Returns:
            A `Request` for each prompt, in order.
        """
        scheduler, sequences = self._sequences(prompts, max_new_tokens, options, text=True)
        requests = [Request(s, scheduler, has_text=self.codec is not None) for s in sequences]
        scheduler.add(sequences)
        return requests

    def generate(
        self, prompts: Rows, max_new_tokens: int | None = None, **options: Unpack[Options]
    ) -> list[list[int]]:
        """Generates from several prompts, and waits until all have finished.

        Args:
            prompts: A list of token ids for each prompt. Their lengths may differ, and copies of a
                prompt get different samples.
            max_new_tokens: As in `submit`.
            **options: As in `submit`.

        Returns:
            A list of new ids for each prompt, without the prompt's own.

        Raises:
            InputError: A prompt or an option is invalid, or the tokens do not fit in the context.
            BackendError: A prompt failed, for example because an activation overflowed. The others
                finish first, and the error's `results` holds their ids.

        Example:
            with ed.load("bundle") as model:
                prompts = [model.encode("ACGT"), model.encode("TT")]
                for new_ids in model.generate(prompts, 16, top_p=0.9, seed=0):
                    print(model.decode(new_ids))
        """
        scheduler, sequences = self._sequences(prompts, max_new_tokens, options)
        for _ in run_together(scheduler, sequences, streamed=False):
            pass
        return [sequence.new_ids for sequence in sequences]

    def stream(
        self, prompts: Rows, max_new_tokens: int | None = None, **options: Unpack[Options]
    ) -> Iterator[tuple[int, int]]:
        """Like `generate`, but yields each id as it is made. Closing the iterator cancels the rest.

        Args:
            prompts: As in `generate`.
            max_new_tokens: As in `generate`.
            **options: As in `generate`.

        Yields:
            A pair of the prompt's index and its new id.
        """
        return run_together(*self._sequences(prompts, max_new_tokens, options), streamed=True)

    def occupancy(self) -> tuple[int, int]:
        """Counts a decoder's unfinished requests.

        Returns:
            A pair of how many are running and how many are waiting for their turn.
        """
        with self._running() as runtime:
            return runtime.decoder().scheduler.occupancy()

    def clear_cache(self) -> None:
        """Frees the memory that is kept between calls, with the requests' stored prefixes.

        The requests' cache goes as soon as none is running.
        """
        with self._running() as runtime:
            runtime.pipeline.clear()
            if isinstance(runtime, DecoderRuntime):
                runtime.scheduler.clear()

    def encode(self, text: str) -> list[int]:
        """Turns text into token ids, with the bundle's tokenizer or alphabet.

        Args:
            text: The text. See docs/generating.md#text-and-ids for case and special tokens.

        Returns:
            A list of ids, which starts with the tokenizer's start token if it adds one.

        Raises:
            InputError: Part of the text has no token, or the bundle has no tokenizer or alphabet.
        """
        return self.text_codec().encode(text)

    def encode_chat(self, messages: Messages, tools: Any = None, **variables: Any) -> list[int]:
        """Turns a conversation into the prompt for the assistant's reply, with the chat template.

        Args:
            messages: A list of messages such as `{"role": "user", "content": "Hello"}`.
            tools: A list of tools for the template to describe, as JSON schemas.
            **variables: Further variables of the template, such as `enable_thinking=False`.

        Returns:
            The prompt's token ids.

        Raises:
            InputError: The bundle has no chat template, or the template rejects the messages.
        """
        # The template writes the special tokens itself.
        return self.text_codec().encode(self.chat_text(messages, tools, variables), bare=True)

    def chat_text(self, messages: Messages, tools: Any, variables: Mapping[str, Any]) -> str:
        """For this package's use: what `encode_chat` encodes."""
        if (chat := self.bundle.manifest.text.chat) is None:
            raise InputError(
                "This bundle has no chat template. Its source needs a tokenizer.json, with a "
                "chat_template.jinja or a chat_template in tokenizer_config.json."
            )
        if taken := variables.keys() & {"messages", "tools"}:
            raise InputError(f"A variable of the template cannot be named {min(taken)}.")
        return render_chat(chat, messages, tools, **variables)

    def decode(self, ids: Iterable[int]) -> str:
        """Turns token ids into text.

        Args:
            ids: Any ids in the vocabulary.

        Returns:
            The text. Bytes that make no character become U+FFFD.

        Raises:
            InputError: An id is out of range, or the bundle has no tokenizer or alphabet.
        """
        checked = checked_ids(ids, self.vocab_size, "the ids")
        return self.text_codec().decode(checked)

    def close(self) -> None:
        """Waits for the running step, then frees the model and its batches.

        Unfinished requests fail. Leaving a `with` block calls this.
        """
        with self._idle:
            runtime, self._runtime = self._runtime, None
            self._idle.wait_for(lambda: not self._calls)
        if runtime:
            runtime.close()
            self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run_rows(self, rows: list[Row], result: Output) -> Iterator[tuple[int, np.ndarray]]:
        """For this package's use: each row's index and result, in no particular order.

        A GPU starts on them at once, so the caller can prepare more rows before it reads these.
        """
        with self._running() as runtime:
            batches = runtime.pipeline.run(rows, result)

        def next_batch() -> list[tuple[int, np.ndarray]] | None:
            with self._running():
                return next(batches, None)

        return chain.from_iterable(iter(next_batch, None))

    def padded_outputs(
        self, ids: np.ndarray, lengths: np.ndarray, positions: range | None = None
    ) -> dict[str, np.ndarray]:
        """For this package's use: an encoder's outputs for rows that are padded on the right."""
        with self._running() as runtime:
            assert isinstance(runtime, EncoderRuntime)
            return runtime.outputs(ids, {}, runtime.output_names, positions, lengths)

    def open_batch(self, rows: int, max_length: int) -> Batch:
        """For this package's use: `batch` without its checks, for one pass over any model."""
        with self._running() as runtime:
            return runtime.decoder().open_batch(rows, max_length)

    def open_cache(self, rows: int, max_length: int) -> Cache:
        """For this package's use: the rows beneath a batch."""
        with self._running() as runtime:
            return runtime.decoder().open_cache(rows, max_length)

    def _sequences(
        self, prompts: Rows, max_new_tokens: int | None, options: Options, text: bool = False
    ) -> tuple[Scheduler, list[Sequence]]:
        self.check_causal()
        own = self.bundle.manifest.text
        defaults = Options(
            stop_ids=self.stop_ids,
            speculate=self.speculates,
            repetition_penalty=own.repetition_penalty,
        )
        settings = checked_settings(
            max_new_tokens, options, defaults, self.vocab_size, self.max_length
        )
        settings = settings.banning(own.banned_ids, own.banned_first_ids)
        codec = self.text_codec() if settings.stop else self.codec if text else None
        if codec and settings.stop:
            # A special token never shows in the text, so it stops by its id.
            special = {
                token for stop in settings.stop if (token := codec.special_id(stop)) is not None
            }
            stop = tuple(map(codec.as_written, settings.stop))
            settings = dataclasses.replace(
                settings, stop=stop, stop_ids=settings.stop_ids | special
            )
        longest = MAX_LENGTH if settings.keep_last else self.max_length
        entropy: Any = np.random.SeedSequence(settings.seed).entropy
        repeats: Counter[tuple[int, ...]] = Counter()
        sequences = []
        for prompt in checked_prompts(prompts, self.vocab_size, longest):
            # Repeats of one prompt get different random numbers: that is how to ask for samples.
            seed = entropy, repeats[key := tuple(prompt)]
            repeats[key] += 1
            stream = TextStream(codec, prompt, settings.stop) if codec else None
            sequences.append(
                Sequence(prompt, settings, seed, self.vocab_size, self.max_length, stream)
            )
        with self._running() as runtime:
            return runtime.decoder().scheduler, sequences

    @contextmanager
    def _running(self) -> Iterator[DecoderRuntime | EncoderRuntime]:
        """Keeps `close` waiting until the block ends."""
        with self._idle:
            if (runtime := self._runtime) is None:
                raise InputError("This model is closed.")
            self._calls += 1
        try:
            yield runtime
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def check_causal(self) -> None:
        """For this package's use: raises InputError unless the model can generate."""
        if not self.spec.causal:
            raise InputError(
                "This model cannot decode: its Engram conv is non-causal (conv_causal is false), "
                "so each new token would change the ones before it. Use `logits`."
            )

    def text_codec(self) -> Codec:
        """For this package's use: the tokenizer or alphabet. Raises InputError if there is none."""
        return required(self.codec)
