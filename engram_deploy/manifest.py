"""`manifest.json`: what a bundle holds and how its graph is driven."""

from typing import Annotated, Final, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from engram_deploy.options import HashKind, Precision, Target
from engram_deploy.spec import Frozen, ModelSpec, TextSpec

FORMAT: Final = "engram-deploy"
FORMAT_VERSION = 1
MAX_LENGTH = 1 << 20

MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "model.onnx"
CUDA_GRAPH_FILE = "model.cuda.onnx"  # where model.onnx has an operator that CUDA lacks
PORTABLE_GRAPH_FILE = "model.portable.onnx"  # where model.onnx has the TensorRT plugin
ENGINES_FOLDER = "engines"
WEIGHTS_FILE = "model.onnx.data"
TOKENIZER_FILE = "tokenizer.json"

# The graph's inputs and outputs other than its state; docs/bundle.md gives their shapes.
INPUT_IDS = "input_ids"
RECENT_IDS = "recent_ids"
PAST_LENGTHS = "past_lengths"
LOGIT_POSITIONS = "logit_positions"
LOGITS = "logits"
HASH_ROWS = "hash_rows"

ElementType = Literal["bool", "uint8", "int32", "int64", "float32"]
# No separators, so that a manifest cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class ExportOptions(Frozen):
    target: Target = "onnxruntime"
    precision: Precision = "fp32"
    hash: HashKind | None = None
    max_length: int = Field(gt=0, le=MAX_LENGTH, strict=True)

    @model_validator(mode="after")
    def _target_can_run_it(self) -> Self:
        if self.hash == "plugin" and self.target != "tensorrt":
            raise ValueError("--hash plugin is a TensorRT plugin, and needs --target tensorrt")
        return self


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


class Decoder(Frozen):
    """A graph that takes tokens in any chunking and keeps their state by position."""

    kind: Literal["decoder"] = "decoder"
    spec: ModelSpec
    states: tuple[StateSpec, ...]
    capacity: PositiveInt | None  # set where the graph fixes the state's length


class TracedOutput(Frozen):
    name: str
    dtype: ElementType
    shape: tuple[NonNegativeInt | str, ...]  # a string is arithmetic on `batch` and `length`


class TracedInput(TracedOutput):
    limit: PositiveInt | None = None  # rows of the embedding that it indexes
    default: int | None = None  # the constant that the module assumes when it is left out
    example_range: tuple[float, float]  # verification draws from it where there is no limit
    used: bool = True  # false if the module ignores it, and the graph has no such input


class Traced(Frozen):
    """A module's whole forward pass. It keeps no state. Its first input is the token ids."""

    kind: Literal["traced"] = "traced"
    module: str  # the class's name
    engram_layers: tuple[str, ...]
    inputs: tuple[TracedInput, ...] = Field(min_length=1)
    arguments: dict[str, JsonValue]  # the example's other keywords, fixed in the graph
    positional: NonNegativeInt  # how many of the module's arguments the example gave by position
    outputs: tuple[TracedOutput, ...] = Field(min_length=1)

    @property
    def states(self) -> tuple[StateSpec, ...]:
        return ()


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
    model: Decoder | Traced = Field(discriminator="kind")

    @property
    def decodes(self) -> bool:
        return isinstance(self.model, Decoder) and self.model.spec.causal
