"""`manifest.json`: what a bundle holds and how its graph is driven."""

from typing import Annotated, ClassVar, Final, Literal, Self, get_args

from pydantic import (
    Discriminator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    Tag,
    model_validator,
)

from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.bundle.ports import (
    HIDDEN,
    LOGIT_POSITIONS,
    LOGITS,
    OUTPUT_POSITIONS,
    ROW_LENGTHS,
    TABLE_ROWS,
    UNMASKED,
    ElementType,
    Port,
    Ports,
)
from engram_deploy.bundle.tails import TAIL_FILES, TailName
from engram_deploy.models.rotation import rotation_block
from engram_deploy.models.spec import EngramSpec, Frozen, ModelSpec, TextSpec, TracedSpec
from engram_deploy.options import (
    HashKind,
    Library,
    Precision,
    TablePlace,
    TableType,
    Target,
    WeightType,
)

FORMAT: Final = "engram-deploy"
FORMAT_VERSION = 7
DIGEST_FIELD = "digest"  # of the manifest's other fields, from format 3 on
MAX_LENGTH = 1 << 20
_CAPACITY_MULTIPLE = 64  # keeps every row of the state on a 256-byte boundary, as TensorRT needs

MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "model.onnx"
CUDA_GRAPH_FILE = "model.cuda.onnx"  # the same model, for ONNX Runtime's CUDA provider
PORTABLE_GRAPH_FILE = "model.portable.onnx"  # where model.onnx has the TensorRT plugin
ENGINES_FOLDER = "engines"
WEIGHTS_FILE = "model.onnx.data"
TABLES_FILE = "tables.bin"  # where the tables are on the host
IMPORTANCE_FILE = "importance.safetensors"  # what guided --weights; verify repeats it
TOKENIZER_FILE = "tokenizer.json"
PROBE_FILE = "probe.npz"  # the outputs that a GPU backend must repeat before it is used
GRAPH_FILES = (GRAPH_FILE, CUDA_GRAPH_FILE, PORTABLE_GRAPH_FILE)
BUNDLE_FILES = (
    *(MANIFEST_FILE, *GRAPH_FILES, *TAIL_FILES.values()),
    *(WEIGHTS_FILE, TABLES_FILE, IMPORTANCE_FILE, TOKENIZER_FILE, PROBE_FILE),
)
ENGINE_FILES = tuple(
    f"{library}.{kind}"
    for library in get_args(Library)
    for kind in ("engine", "json", "timing", *(f"{tail}.engine" for tail in TAIL_FILES))
)

# No separators, so that a manifest cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
BranchName = Annotated[
    str, Field(pattern=r"^(engrams\.\d+|layers\.\d+\.(attention|feed_forward))$")
]


class ExportOptions(Frozen):
    target: Target = "onnxruntime"
    precision: Precision = "fp32"
    weights: WeightType | None = None
    tables: TableType | None = None
    tables_on: TablePlace = "device"
    hash: HashKind | None = None
    max_length: int = Field(gt=0, le=MAX_LENGTH, strict=True)
    max_kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    min_top1: Annotated[float, Field(ge=0, le=1)] | None = None
    rotated: bool = False  # channels were mixed before rounding; export sets it, from format 6 on

    @model_validator(mode="after")
    def _target_can_run_it(self) -> Self:
        if self.hash == "plugin" and self.target != "tensorrt":
            raise ValueError("--hash plugin is a TensorRT plugin, and needs --target tensorrt")
        if self.hash == "plugin" and self.tables_on == "host":
            raise ValueError("with --tables-on host the runtime hashes, so drop --hash plugin")
        if not self.rounds and (self.max_kl, self.min_top1) != (None, None):
            raise ValueError("--max-kl and --min-top1 are budgets for a bundle that rounds")
        return self

    @property
    def capacity(self) -> int:
        """The most positions that a row's state can have, in any graph of the bundle."""
        padding = -self.max_length % _CAPACITY_MULTIPLE if self.target == "tensorrt" else 0
        return self.max_length + padding

    @property
    def lossy(self) -> bool:
        return bool(self.weights or self.tables)

    @property
    def rounds(self) -> bool:
        """Whether the bundle stores other numbers than fp32 would."""
        return self.lossy or self.precision != "fp32"

    @property
    def rounds_inputs(self) -> bool:
        """ONNX Runtime's integer products on a CPU round their inputs to int8 as well."""
        return self.weights is not None and self.target == "onnxruntime"

    @property
    def exact(self) -> bool:
        """Whether results are the same however tokens are grouped into steps.

        A wider step adds up in another order. In fp32 that is lost in the sixth digit, but fp16 and
        int8 round it up to differences that can change a greedy choice.
        """
        return self.precision == "fp32" and not self.rounds_inputs

    @property
    def table_type(self) -> Precision | TableType:
        return self.tables or self.precision

    def table_rotation(self, width: int) -> int:
        """How many neighbouring channels of a stored table row are mixed."""
        return rotation_block(width) if self.rotated and self.tables == "int4" else 1


class FileRecord(Frozen):
    size: NonNegativeInt
    sha256: str


class StateSpec(Frozen):
    """A zero-filled `[rows, heads, capacity + lead, width]` buffer, updated in place."""

    input: str
    output: str
    dtype: Precision
    heads: PositiveInt
    width: PositiveInt
    lead: NonNegativeInt = 0  # frames before position 0, which stay zero

    def shape(self, rows: int, capacity: int) -> tuple[int, int, int, int]:
        return rows, self.heads, capacity + self.lead, self.width

    @property
    def position_bytes(self) -> int:
        """Of one position in one head."""
        return self.width * DTYPES[self.dtype].numpy.itemsize

    def nbytes(self, rows: int, capacity: int) -> int:
        return rows * self.heads * (capacity + self.lead) * self.position_bytes


class Head(Frozen):
    """What an encoder's logits mean: a masked model has a `mask_id`, and a classifier `labels`."""

    mask_id: NonNegativeInt | None = None
    labels: tuple[str, ...] = ()
    problem: Literal["single_label", "multi_label", "regression"] = "single_label"


class StoredAs(Frozen):
    """How a module's matrix is used, which decides how the options round it."""

    role: Literal["matrix", "head", "embedding"]
    by_columns: bool = False  # the module keeps it as `[inputs, outputs]`


class DecoderCall(Frozen):
    """How a live module is called for its logits, with no cache."""

    ids: str  # the name of its argument for them
    masks: dict[str, ElementType]  # its arguments that take a one for each token
    arguments: dict[str, JsonValue]  # its other keywords, fixed in the graph
    positional: NonNegativeInt  # how many of its arguments the example gave by position
    output: str  # the name of the logits among its results
    last_only: bool = False  # it returns only the last position's


class TracedFrom(Frozen):
    """What verification needs, to run a decoder's module with the numbers that are stored."""

    call: DecoderCall
    engram_layers: tuple[str, ...]
    matrices: dict[str, StoredAs]  # by name in the module


def _spec_kind(spec: object) -> str:
    is_traced = "module" in spec if isinstance(spec, dict) else isinstance(spec, TracedSpec)
    return "traced" if is_traced else "written"


class Decoder(Frozen):
    """A graph that takes tokens in any chunking and keeps their state by position."""

    kind: Literal["decoder"] = "decoder"
    spec: Annotated[
        Annotated[ModelSpec, Tag("written")] | Annotated[TracedSpec, Tag("traced")],
        Discriminator(_spec_kind),
    ]
    traced: TracedFrom | None = None
    states: tuple[StateSpec, ...]
    capacity: PositiveInt | None  # set where the graph fixes the state's length
    graphs: dict[FileName, Ports]
    # The branches that are computed at a smaller size to fit fp16, each with its power of two.
    shifts: dict[BranchName, Annotated[int, Field(gt=0, lt=128)]] = Field(default_factory=dict)

    head: ClassVar[Head] = Head()

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if isinstance(self.spec, TracedSpec) != (self.traced is not None):
            raise ValueError("`traced` goes with the spec of a traced decoder, and with no other")
        return self

    @property
    def engram(self) -> EngramSpec | None:
        return self.spec.engram

    @property
    def decodes(self) -> bool:
        return self.spec.causal

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def hidden_state(self) -> tuple[str, int] | None:
        """The name and the width of the output that embeddings are pooled from."""
        return (HIDDEN, self.spec.dim) if self.ports(GRAPH_FILE).has(HIDDEN) else None

    def ports(self, graph: str) -> Ports:
        return self.graphs.get(graph) or Ports(inputs=(), outputs=())


class EncoderInput(Port):
    limit: PositiveInt | None = None  # rows of the embedding that it indexes
    default: int | None = None  # the constant that the module assumes when it is left out
    example_range: tuple[float, float]  # verification draws from it where there is no limit
    used: bool = True  # false if the module ignores it, and the graph has no such input


class Encoder(Frozen):
    """A whole forward pass, which keeps no state. Its first input is the token ids."""

    kind: Literal["encoder"] = "encoder"
    module: str  # the class's name
    engram_layers: tuple[str, ...]
    inputs: tuple[EncoderInput, ...] = Field(min_length=1)
    arguments: dict[str, JsonValue]  # the example's other keywords, fixed in the graph
    positional: NonNegativeInt  # how many of the module's arguments the example gave by position
    outputs: tuple[Port, ...] = Field(min_length=1)
    hidden_from: str | None = None  # the submodule whose result is added as the last hidden state
    head: Head = Head()
    picked: tuple[str, ...] = ()  # the outputs that are computed only at the asked positions
    matrices: dict[str, StoredAs] = Field(default_factory=dict)  # by name in the module
    engram: EngramSpec | None = None  # of all its layers, if their tables are on the host
    takes_lengths: tuple[FileName, ...] = ()  # the graphs that are told each row's length
    # In a step up to this wide, export found that a padded row gets just what it gets alone.
    padded_length: NonNegativeInt = 0
    replays: bool = False  # CUDA's graph neither waits for the host nor copies from it

    states: ClassVar[tuple[StateSpec, ...]] = ()
    capacity: ClassVar[int | None] = None
    decodes: ClassVar[bool] = False

    @property
    def vocab_size(self) -> int:
        return self.inputs[0].limit or 1

    @property
    def picks_logits(self) -> bool:
        """Whether the logits can be left out while another output is computed."""
        return LOGITS in self.picked and len(self.outputs) > 1

    @property
    def hidden_state(self) -> tuple[str, int] | None:
        layers = [port for port in self.outputs if port.name.startswith("hidden_states.")]
        port = self.output(HIDDEN) or (layers[-1] if layers else None)
        if port and port.shape[:-1] == ("batch", "length") and isinstance(port.shape[-1], int):
            return port.name, port.shape[-1]
        return None

    @property
    def mask(self) -> EncoderInput | None:
        """The input that tells real tokens from padding."""
        masks = (port for port in self.inputs if port.name in ("attention_mask", "mask"))
        return next((port for port in masks if len(port.shape) == 2), None)

    def output(self, name: str) -> Port | None:
        return next((port for port in self.outputs if port.name == name), None)

    def ports(self, graph: str) -> Ports:
        inputs: list[Port] = [port for port in self.inputs if port.used]
        if engram := self.engram:
            width = len(engram.layers) * engram.heads * engram.d_mem
            inputs.append(Port(name=TABLE_ROWS, dtype="float32", shape=("batch", "length", width)))
        if graph in self.takes_lengths:
            inputs.append(Port(name=ROW_LENGTHS, dtype="int32", shape=("rows",)))
            if graph == CUDA_GRAPH_FILE:
                inputs.append(Port(name=UNMASKED, dtype="int32", shape=("unmasked",)))
        counts = dict.fromkeys(self.picked, "wanted")
        if self.picked:
            inputs.append(Port(name=OUTPUT_POSITIONS, dtype="int64", shape=("wanted",)))
        if self.picks_logits:
            counts[LOGITS] = "wanted_logits"
            inputs.append(Port(name=LOGIT_POSITIONS, dtype="int64", shape=(counts[LOGITS],)))
        outputs = (
            port.model_copy(update={"shape": ("batch", counts[port.name], *port.shape[2:])})
            if port.name in counts
            else port
            for port in self.outputs
        )
        return Ports(inputs=tuple(inputs), outputs=tuple(outputs))


class Verification(Frozen):
    status: Literal["passed", "unverified"]
    detail: str

    def __str__(self) -> str:
        return self.detail if self.status == "passed" else f"Unverified: {self.detail}."


class Manifest(Frozen):
    format: Literal["engram-deploy"] = FORMAT
    format_version: int = FORMAT_VERSION
    producer: str
    options: ExportOptions
    verification: Verification
    files: dict[FileName, FileRecord]
    text: TextSpec
    model: Decoder | Encoder = Field(discriminator="kind")
    tails: dict[TailName, Ports] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _graphs_have_ports(self) -> Self:
        for name in self.files.keys() & GRAPH_FILES:
            if not self.model.ports(name).outputs:
                raise ValueError(f"{name} has no ports")
        if missing := {TAIL_FILES[tail] for tail in self.tails} - self.files.keys():
            raise ValueError(f"{min(missing)} is not among the files")
        return self
