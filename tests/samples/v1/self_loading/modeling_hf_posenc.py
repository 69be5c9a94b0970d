"""Loads this folder with its position scheme, through the package hf-posenc."""

from hf_posenc.saving.remote_code import CausalLMLoader, ImageTextToTextLoader  # noqa: F401
