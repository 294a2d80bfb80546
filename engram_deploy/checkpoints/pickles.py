"""Reading a PyTorch file that holds Python objects beside its weights. None of their code runs."""

import io
import pickle
import pickletools
import threading
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch
from torch._utils import IMPORT_MAPPING, NAME_MAPPING

from engram_deploy.errors import CheckpointError

MAX_PICKLE_BYTES = 256 << 20  # of the file's structure, apart from its tensors
LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # the pickled number that starts an old file
_MAX_CLASSES = 1024
_SYSTEM_MODULES = ("os", "posix", "nt", "sys")  # no checkpoint needs them, and PyTorch refuses them
_LOADING = threading.Lock()  # PyTorch keeps one list of allowed classes for the whole process


class Inert:
    """Takes the place of a pickled class or function, and only keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any) -> Any:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertDict(Inert):
    """PyTorch's reader adds items only to the standard containers, so a subclass becomes one."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _InertList(Inert):
    def __new__(cls, *arguments: Any) -> Any:
        return []


def load_inert(path: Path) -> Any:
    """The file's content, with an `Inert` for each object that PyTorch would refuse."""
    with path.open("rb") as file:
        if LEGACY_MAGIC in file.read(32):
            raise CheckpointError(
                f"{path} is in the format that torch.save wrote before PyTorch 1.6, which PyTorch "
                "no longer reads safely. Where you trust the file, save it again: "
                "`torch.save(torch.load(path, weights_only=False), path)`."
            )
    try:
        try:
            return _load(path, {})
        except pickle.UnpicklingError:
            classes = _pickled_classes(path)
        for name in classes:
            if name.partition(".")[0] in _SYSTEM_MODULES:
                raise pickled_object_error(path, name)
        return _load(path, classes)
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if "unable to mmap" in str(error):  # torch maps it writable, which needs memory to match
            raise CheckpointError(
                f"PyTorch cannot map {path} ({error}). A checkpoint larger than this machine's "
                "memory must be saved as safetensors."
            ) from error
        raise CheckpointError(
            f"{path} is truncated, or is not a file that torch.save wrote with its default "
            f"settings ({type(error).__name__})."
        ) from error


def pickled_object_error(path: Path, name: str) -> CheckpointError:
    return CheckpointError(
        f"{path} needs a pickled Python object ({name:.100}). Loading it could run code, so it is "
        "refused. Where you trust the file, save the weights: `torch.save(model.state_dict(), "
        "path)`."
    )


def _load(path: Path, classes: dict[str, type[Inert]]) -> Any:
    # The classes that PyTorch allows by itself take precedence over these.
    allowed: Any = [(type("Inert", (base,), {"name": n}), n) for n, base in classes.items()]
    with (
        _LOADING,
        torch.serialization.safe_globals(allowed),
        warnings.catch_warnings(action="ignore"),
    ):
        return torch.load(path, "cpu", weights_only=True, mmap=True)


def _pickled_classes(path: Path) -> dict[str, type[Inert]]:
    with zipfile.ZipFile(path) as archive:
        member = next(m for m in archive.infolist() if m.filename.endswith("/data.pkl"))
        if member.file_size > MAX_PICKLE_BYTES:
            raise CheckpointError(
                f"{path} holds over {MAX_PICKLE_BYTES >> 20} MB of Python objects beside its "
                "tensors. Save the state dict alone."
            )
        return _scan(io.BytesIO(archive.read(member)))


def _scan(file: IO[bytes]) -> dict[str, type[Inert]]:
    """Each global that a pickle names, with the stand-in that suits what is done to its objects.

    It follows the pickle's stack, on which an object is known only by the name of its class.
    """
    classes: dict[str, type[Inert]] = {}
    stack: list[Any] = []
    marks, memo = [], {}
    argument: Any
    for opcode, argument, _ in pickletools.genops(file):
        name, before = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name == "GLOBAL":
            module, _, attribute = argument.partition(" ")
            # Protocol 2 writes the names that Python 2 had.
            renamed = IMPORT_MAPPING.get(module, module), attribute
            stack.append(".".join(NAME_MAPPING.get((module, attribute), renamed)))
            classes.setdefault(stack[-1], Inert)
            if len(classes) > _MAX_CLASSES:
                raise ValueError("too many classes")
        elif name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        else:
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            else:
                start = len(stack) - len(before)
            keeps_class = name.startswith(("REDUCE", "NEWOBJ", "BUILD", "SETITEM", "APPEND"))
            subject = stack[start] if keeps_class else None
            stack[start:] = [subject] * len(opcode.stack_after)
            if subject and name.startswith(("SETITEM", "APPEND")):
                classes[subject] = _InertDict if name.startswith("SETITEM") else _InertList
    return classes
