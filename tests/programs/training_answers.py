"""What the report on each faulty program of `trainings` must say."""

from pathlib import Path

from tests.programs import trainings
from tokensan.tracer.report.text_report import render_incident


def line(mark, function):
    lines = Path(trainings.__file__).read_text().splitlines()
    (number,) = (at for at, text in enumerate(lines, 1) if text.endswith(f"# <{mark}>"))
    return f"{trainings.__file__}:{number} in {function}"


AT_STEP_3 = {"cause": "nan_loss", "step": 3, "phase": "forward"}
IN_SAMPLE_5 = AT_STEP_3 | {"row": 1, "sample": 5}
LABELS = AT_STEP_3 | {"kind": "labels_ignored", "sample": [4, 5], "says": "every label"}
FEATURE = IN_SAMPLE_5 | {"kind": "input", "argument": "features", "says": "look at this sample"}
OVERFLOW = AT_STEP_3 | {"kind": "overflow", "dtype": "float16", "says": "use bfloat16"}
DOWN = OVERFLOW | {"module": "model.layers.1.mlp.down_proj"}
MASKED = IN_SAMPLE_5 | {"kind": "masked_row", "says": "fully masked row"}
ROOT = IN_SAMPLE_5 | {"cause": "nan_gradient", "phase": "backward", "operation": "sqrt"}
ROOT |= {"line": line("root", "distance"), "says": "add a small epsilon"}
WEIGHT = {"step": 1, "kind": "weight", "sample": None}

ANSWERS = {
    "ignored labels in a trainer": LABELS | {"ignore_index": -100},
    "ignored labels with lora and checkpoints": LABELS,
    "ignored labels in a loop": LABELS | {"ignore_index": -1},
    "a nan feature in a loop": FEATURE,
    "a nan feature with accumulation": FEATURE | {"step": 2},
    "a nan feature when compiled": FEATURE | {"argument": "input"},
    "an infinite target": IN_SAMPLE_5 | {"kind": "input", "variable": "wanted"},
    "flat rewards": AT_STEP_3
    | {"line": line("rewards", "policy_loss"), "sample": 4, "says": "divides by rewards.std()"},
    "an overflow under a scaler": DOWN,
    "an overflow with lora": DOWN | {"module": f"base_model.model.{DOWN['module']}"},
    "an overflow with checkpoints": DOWN,
    "an overflow with reentrant checkpoints": DOWN,
    "an overflow in its own model": OVERFLOW | {"module": "head", "row": 1},
    "left padding in its own model": MASKED | {"module": "Attention", "mask": "attention_mask"},
    "left padding in a librarys": MASKED | {"mask": "key_padding_mask"},
    "a root of zero in the loss": ROOT | {"module": None},
    "a root of zero in a module": ROOT | {"module": "Pairs"},
    "a root of zero in a checkpoint": ROOT | {"module": "Pairs"},
    "the log of a negative number": AT_STEP_3 | {"operation": "log", "line": line("log", "losses")},
    "a broken checkpoint": WEIGHT | {"parameter": "model.layers.1.mlp.up_proj.weight"},
    "an unset buffer": WEIGHT | {"parameter": "model.rotary_emb.inv_freq", "says": "the buffer"},
    "training on two ranks": FEATURE | {"rank": 1, "sample": 11, "says": "step 3, rank 1:"},
}


def assert_answer(incident, answer):
    report = " ".join(render_incident(incident).split())
    found = incident.first | (incident.detail("nan_origin") or {})
    expected = {name: value for name, value in answer.items() if name != "says"}
    assert {name: found.get(name) for name in expected} == expected, report
    assert answer.get("says", "") in report
