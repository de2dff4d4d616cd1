"""A scene's fitted parameters in a file.

inference.save_params(inference.fit(stars, images), "stars.safetensors")
stars = inference.load_params(stars, "stars.safetensors")
"""

from typing import Any

from guides import storage
from guides.guide import signature
from programs.scene import Scene

KIND = "params"
_GROUPS = "value.", "error."


def save_params(scene: Scene, path: storage.PathLike, **notes: Any) -> None:
    """Write the values and their standard errors. ``notes`` is any JSON, kept in the header."""
    if not scene.params:
        raise ValueError(f"the program {scene.name!r} has no pyro.param to save")
    groups = zip(_GROUPS, (scene.params, scene.errors))
    tensors = {prefix + name: part for prefix, group in groups for name, part in group.items()}
    storage.save(path, KIND, tensors, program=scene.name, signature=signature(scene), notes=notes)


def load_params(scene: Scene, path: storage.PathLike) -> Scene:
    """A new scene, with what :func:`save_params` or ``unrender fit`` wrote for this program."""
    tensors, header = storage.load(path, KIND)
    values, errors = (
        {key.removeprefix(prefix): part for key, part in tensors.items() if key.startswith(prefix)}
        for prefix in _GROUPS
    )
    theirs = sorted(values), header["signature"]["sites"]
    mine = sorted(scene.params), signature(scene)["sites"]
    if theirs != mine:
        raise ValueError(
            f"{path} holds parameters for the program {header['program']!r} ({_brief(*theirs)}), "
            f"not for {scene.name!r} ({_brief(*mine)}); fit that program itself"
        )
    return scene.with_params(values, errors)


def _brief(params: list[str], sites: list[list[Any]]) -> str:
    names = ", ".join(site[0] for site in sites)
    return f"sites: {names}; parameters: {', '.join(params) or 'none'}"
