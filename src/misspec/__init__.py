"""Correct inference from a wrong probability model.

The public names are listed in `__init__.pyi` and loaded when first used. So is their loader, which lets the
command take charge of Ctrl-C before anything slow is imported.
"""

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    import lazy_loader

    load, _, names = lazy_loader.attach_stub(__name__, __file__)
    return names if name == "__all__" else load(name)


def __dir__() -> list[str]:
    return sorted(__getattr__("__all__"))
