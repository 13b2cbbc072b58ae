"""aihwkit and badcrossbar on the analog benchmark's workloads. It runs in their environment."""

import json
import logging
import time
from typing import Any

import badcrossbar
import numpy as np
import torch
from aihwkit.inference import PCMLikeNoiseModel, ReRamWan2022NoiseModel
from aihwkit.inference.compensation.drift import GlobalDriftCompensation
from aihwkit.nn import AnalogLinear
from aihwkit.optim import AnalogSGD
from aihwkit.simulator import configs
from aihwkit.simulator.presets import StandardHWATrainingPreset
from aihwkit.simulator.tiles import AnalogTile

from benchmarks import analog_workloads as work
from benchmarks import timing


def _layer(kernel: np.ndarray, config: Any) -> Any:
    layer = AnalogLinear(*kernel.shape, bias=False, rpu_config=config)
    layer.set_weights(torch.tensor(kernel.T.copy()))
    return layer.eval()


def _config(column_scales: bool = True) -> Any:
    config = StandardHWATrainingPreset()
    config.pre_post.input_range.enable = False
    config.mapping.weight_scaling_columnwise = column_scales
    return config


def _error(config: Any, seconds: float | None, is_normal: bool) -> float:
    found = []
    for seed in work.SEEDS:
        x, kernel = work.operands(seed, is_normal)
        layer = _layer(kernel, config)
        if seconds is not None:  # It programs first, and then drifts the programmed cells.
            layer.drift_analog_weights(seconds)
        with torch.no_grad():
            found.append(work.error(layer(torch.tensor(x)).numpy(), x, kernel))
    return float(np.mean(found))


def _errors() -> dict[str, float]:
    found = {}
    for name, (has_device, column_scales) in work.TILES.items():
        found[name] = _error(_config(column_scales), 0 if has_device else None, True)
    config = _config(column_scales=False)
    config.forward.is_perfect, config.noise_model = True, PCMLikeNoiseModel(g_max=25)
    for kind, compensation in (("raw", None), ("compensated", GlobalDriftCompensation())):
        config.drift_compensation = compensation
        for name, seconds in work.TIMES.items():
            found[f"{kind}, {name}"] = _error(config, seconds, False)
    config.drift_compensation, config.noise_model = None, ReRamWan2022NoiseModel(g_max=40)
    found["ReRAM in a layer"] = _error(config, work.TIMES["a day"], False)
    x, kernel = work.operands(0, False)
    held = config.noise_model.apply_noise(torch.tensor(kernel), work.TIMES["a day"])
    found["ReRAM, a day"] = work.error(x @ held.numpy(), x, kernel)
    return found


def _times() -> dict[str, float]:
    x, kernel, errors = work.timed()
    x, errors = torch.tensor(x), torch.tensor(errors)
    no_drop = _config()
    no_drop.forward.ir_drop = 0
    default, plain = _layer(kernel, _config()), _layer(kernel, no_drop)
    default.program_analog_weights(), plain.program_analog_weights()
    aware = StandardHWATrainingPreset()  # By itself, it leaves the weights without noise.
    aware.modifier.type, aware.modifier.std_dev = configs.WeightModifierType.PROG_NOISE, 1.0
    aware.clip.type, aware.clip.sigma = configs.WeightClipType.LAYER_GAUSSIAN, 2.5
    trained = _layer(kernel, aware).train()
    optimizer = AnalogSGD(trained.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        (trained(x) * errors).sum().backward()
        optimizer.step()

    def pulses(device: Any) -> Any:
        tile = AnalogTile(512, 512, configs.SingleRPUConfig(device=device))
        tile.set_learning_rate(work.RATE)
        return lambda: tile.update(x, errors)

    calls = {
        "forward": torch.no_grad()(lambda: default(x)),
        "no drop": torch.no_grad()(lambda: plain(x)),
        "step": step,
        "constant": pulses(configs.ConstantStepDevice()),
        "soft": pulses(configs.SoftBoundsDevice()),
    }
    return timing.medians(calls, seconds=2)


def _wires() -> tuple[float, list[list[float]]]:
    logging.disable(logging.INFO)
    ohms, start = 1e6 / work.array(), time.perf_counter()
    solution = badcrossbar.compute(
        np.eye(len(ohms)), ohms, r_i=work.OHMS, node_voltages=False, all_currents=False
    )
    return 1e3 * (time.perf_counter() - start), (1e6 * solution.currents.output).tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    wires_ms, matrix = _wires()
    answer = {"errors": _errors(), "times": {**_times(), "wires": wires_ms}, "matrix": matrix}
    print(json.dumps(answer))
