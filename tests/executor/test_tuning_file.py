"""The file of tile sizes. Nothing here names a size, so the kernels may change theirs."""

import logging

import pytest
import torch

from lorakeet.common.errors import StartupError
from lorakeet.executor.process.device import open_kernels
from lorakeet.executor.process.tuning_file import card_name, default_path, load_tuning, save_sizes
from lorakeet.kernels.gpu.tuning import Tuning, candidates, describe_sizes
from scripts.server import Process, Server
from tests.support.local import DEVICE

CARD = 'NVIDIA "H100" 80GB.HBM3 é'
TUNED = Tuning(**{kernel: candidates(kernel)[-1] for kernel in vars(Tuning())})
SIZE = next(iter(vars(Tuning().attention)))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO)


def save(path, card):
    for kernel, sizes in vars(TUNED).items():
        save_sizes(path, card, kernel, sizes)
    return path


def test_each_card_keeps_its_own_sizes(tmp_path):
    path = save(tmp_path / "tuning.toml", CARD)
    save_sizes(path, "another", "lora", TUNED.lora)
    assert load_tuning(path, CARD) == TUNED != Tuning()
    assert load_tuning(path, "another") == Tuning(lora=TUNED.lora)


def test_a_file_for_another_card_is_not_applied(tmp_path, caplog):
    assert load_tuning(save(tmp_path / "tuning.toml", "NVIDIA H200"), "NVIDIA L4") == Tuning()
    assert "is for 'NVIDIA H200' and not for 'NVIDIA L4'" in caplog.text


def test_the_kernels_take_the_default_file_if_there_is_one(tmp_path, caplog):
    assert open_kernels("triton", DEVICE, torch.float32).tuning == Tuning()
    assert f"there is no {tmp_path}/cache/lorakeet/tuning.toml" in caplog.text
    save(default_path(), card_name(torch.device(DEVICE)))
    assert open_kernels("triton", DEVICE, torch.float32).tuning == TUNED


def test_other_kernels_say_that_they_leave_it_unread(tmp_path, caplog):
    open_kernels("reference", "cpu", torch.float32, tuning_file=tmp_path / "tuning.toml")
    assert "tuning.toml is not read" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    path = save(tmp_path / "tuning.toml", CARD)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert load_tuning(path, CARD) == TUNED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[card.attention\n", "cannot be read as TOML"),
        (f"[card.attention]\n{SIZE} = 1\n{SIZE} = 2\n", "line 3"),
        ("[card.loar]", "'loar' is unknown; the keys are lora, "),
        ("[card.attention]\nwidth = 1", f"attention: 'width' is unknown; the keys are {SIZE}"),
        (f"[card.attention]\n{SIZE} = -7", f"attention: {SIZE} must"),
        (f"[other.attention]\n{SIZE} = '256'", f"at 'other': attention: {SIZE} must be an integer, not '256'"),
        (f"[card.attention]\n{SIZE} = true", "must be an integer, not True"),
        (f"[card.attention]\n{SIZE} = 256.0", "must be an integer, not 256.0"),
        ("[card]\nattention = 1", "attention: it must be a table"),
        (f"[attention]\n{SIZE} = 256", "named by a card and a kernel"),
        ("card = 1", "named by a card and a kernel"),
    ],
)
def test_a_fault_is_named(tmp_path, text, cause):
    path = tmp_path / "tuning.toml"
    path.write_text(text)
    with pytest.raises(StartupError, match=str(path)) as caught:
        load_tuning(path, "card")
    assert cause in str(caught.value)


def test_a_server_takes_the_file_that_its_config_names(tied, tmp_path):
    path = save(tmp_path / "tuning.toml", "cpu")
    config = tmp_path / "config.toml"
    config.write_text(f"tuning = '{path}'\nkernels = 'triton'\ndevice = 'cpu'\nmax_context = 32")
    with Server(tied, "--config", config) as server:
        assert f"Tile sizes for 'cpu', from {path}: lora {describe_sizes(TUNED.lora)};" in server.log


def test_a_bad_file_stops_the_server(tied, tmp_path):
    path = tmp_path / "tuning.toml"
    path.write_text("[cpu.lora]\nwidth = 1")
    with Process("serve", "--model", tied, "--listen", "127.0.0.1:0", "--kernels=triton", "--tuning", path) as server:
        assert server.process.wait(200) == 1
        assert f"the tuning file {path} is wrong at 'cpu': lora: 'width' is unknown" in server.log
        assert "Traceback" not in server.log
