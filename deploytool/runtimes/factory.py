"""PyTorch models made by the user's own code: `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import pickle
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from deploytool.errors import InputError
from deploytool.files import read_start
from deploytool.runtimes.pytorch import TorchModel, foreign_code
from deploytool.spec.metadata import as_notes, names_in_order

# Where training scripts keep the state dict, best first: an average beats the last step.
STATE_KEYS = ("ema", "state_dict", "model_state_dict", "model")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # added by DataParallel and torch.compile


def from_factory(label: str, location: str, name: str, weights: Path | None, device: str) -> TorchModel:
    known = set(sys.modules)
    with foreign_code(
        f"cannot make a model from '{label}'", hint="a function or class that needs no arguments"
    ):
        source = _import(location)
        made: Any = reduce(getattr, name.split("."), source)
        # Seeded, so that whatever is left at its initial value is the same in export and verify.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module = made if isinstance(made, torch.nn.Module) else made()
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"'{label}' gave a {type(module).__name__}", hint="return a torch.nn.Module from it")
    if weights:
        _load_weights(module, weights)
    files = tuple(Path(file) for file in (source.__file__, weights) if file)
    model = TorchModel(label, files, module.eval(), device, _configured(module))
    used = (sys.modules.keys() - known) | {type(layer).__module__ for layer in module.modules()}
    model.imported = tuple(sorted(_project_files(used) - {file.resolve() for file in files}))
    return model


def _configured(module: torch.nn.Module) -> dict[str, str]:
    """What a model of the transformers library says of itself."""
    config = getattr(module, "config", None)
    if not isinstance(kind := getattr(config, "model_type", None), str):
        return {}
    return {"model_type": kind, **as_notes(names_in_order(getattr(config, "id2label", None)), None)}


def _project_files(modules: Iterable[str]) -> set[Path]:
    """Installed packages are left out: upgrading one does not make a model another."""
    library = Path(sysconfig.get_path("stdlib")).resolve()
    names = (getattr(sys.modules.get(name), "__file__", None) for name in modules)
    return {
        path
        for path in (Path(name).resolve() for name in names if isinstance(name, str))
        if path.is_file()
        and library not in path.parents
        and not {"site-packages", "dist-packages"} & {*path.parts}
    }


def _import(location: str) -> ModuleType:
    """As Python does: a script sees the modules beside it, and both forms see the working folder."""
    path = Path(location)
    for folder in (Path.cwd(), path.parent.resolve()):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    if path.suffix != ".py":
        return importlib.import_module(location)
    read_start(path)
    spec = importlib.util.spec_from_file_location(f"deploytool_factory_{path.stem}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_weights(module: torch.nn.Module, path: Path) -> None:
    read_start(path)
    with foreign_code(f"cannot read the weights in '{path}'", hint="torch.save(model.state_dict(), FILE)"):
        state = _read_state(path)
    for prefix in WRAPPER_PREFIXES:
        if not any(key.startswith(prefix) for key in module.state_dict()):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        causes = [line.strip()[:200] for line in str(error).splitlines()[1:4]]
        raise InputError(
            f"the weights in '{path}' do not fit the model",
            *causes,
            hint="the factory that they were trained with",
        ) from error


def _read_state(path: Path) -> Mapping[str, Any]:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    try:
        saved = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"'{path}' holds pickled objects, not only tensors, and loading those can run any code",
            hint="torch.save(model.state_dict(), FILE), or load it in the factory if you trust it",
        ) from error
    return dict(next((saved[key] for key in STATE_KEYS if isinstance(saved.get(key), Mapping)), saved))
