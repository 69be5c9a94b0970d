"""The logic of ``make gpu-check``, on the CPU."""

import gpu_check
import torch


def test_every_check_passes_and_the_table_is_whole(capsys):
    assert gpu_check.main(["--device", "cpu", "--tiny"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (
        sum("compiled decoding | pass" in line or "back end | pass" in line for line in lines) == 2
    )
    rows = [line.split(" | ") for line in lines if line.startswith("| 256 ")]
    assert [row[1] for row in rows] == ["none", gpu_check.SPARSE, "self-extend", "dynamic-yarn"]
    assert float(rows[1][5][:-1]) < 1 < float(rows[2][5][:-1])


def test_a_device_that_computes_something_else_fails(monkeypatch):
    reference, ids = gpu_check.build(gpu_check.SMALL, 16, "dca", 64), torch.arange(64)[None]
    other = gpu_check.build(gpu_check.SMALL, 16, "rerope", 64)
    monkeypatch.setattr(gpu_check.copy, "deepcopy", lambda _: other)
    found = gpu_check.against_cpu(reference, ids, "cpu", torch.float32)
    assert not gpu_check.outcome(gpu_check.TOLERANCES[torch.float32], lambda: found)[0]
