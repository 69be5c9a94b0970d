"""``hf-posenc serve``."""

from typing import Annotated

from typer import Option

from hf_posenc.cli import flags, printing


def serve(
    model: flags.Model,
    method: flags.Method = None,
    max_length: flags.MaxLength = None,
    original_length: flags.OriginalLength = None,
    host: Annotated[str, Option(help="0.0.0.0 lets in anyone on the network.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    cache_tokens: Annotated[
        str | None,
        Option(help="The KV cache of all requests, such as 64k.", show_default="by free memory"),
    ] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
) -> None:
    """Answer the OpenAI API with one model.

    With --max-length alone the method is auto. With neither, the model runs as it was saved.
    """
    from hf_posenc.runs.devices import Placement
    from hf_posenc.schemes.specs import choose_scheme
    from hf_posenc.serving import api

    scheme = choose_scheme(method, max_length, original_length)
    api.serve(
        model,
        scheme,
        Placement.choose(device, dtype),
        host=host,
        port=port,
        cache_tokens=cache_tokens,
        report=printing.say,
    )
