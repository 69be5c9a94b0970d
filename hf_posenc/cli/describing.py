"""``hf-posenc methods``."""

from hf_posenc.cli import printing


def methods() -> None:
    """List the methods and their options."""
    from hf_posenc.schemes import registry
    from hf_posenc.schemes.base import Scheme

    shared = registry.option_names(Scheme)
    schemes = list(registry.scheme_classes().values())
    for kind in dict.fromkeys(scheme.kind for scheme in schemes):
        rows = [
            (
                scheme.name,
                str(scheme.__doc__).split("\n")[0].replace("``", ""),
                ", ".join(name for name in registry.option_names(scheme) if name not in shared),
            )
            for scheme in schemes
            if scheme.kind == kind
        ]
        printing.table(kind[0].upper() + kind[1:], ("method", "what it does", "options"), rows)
    printing.say(f"All take {', '.join(shared)}. `none` is the model as it was loaded.")
