"""What checking steps costs a real script: distilgpt2 under the Hugging Face Trainer.

    python benchmarks/step_cost.py [--steps 200]

It needs the `full-size` group. The script is this file with `--train`, alone and then watched.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def train(steps, file):
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    times = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(time.process_time())

        def on_step_end(self, *_, **__):
            times.append(time.process_time() - times.pop())

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    data = [{"input_ids": x, "labels": x} for x in torch.randint(50257, (4 * steps, 128))]
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    settings = TrainingArguments(
        str(file.parent), per_device_train_batch_size=4, max_steps=steps, use_cpu=True, **quiet
    )
    Trainer(model, settings, train_dataset=data, callbacks=[Clock()]).train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    file.write_text(json.dumps([times, peak]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--train", type=Path, metavar="FILE", help="be the script")
    if (args := parser.parse_args()).train:
        return train(args.steps, args.train)
    runs, program = [], Path(sys.executable).with_name("paddle-gradcheck")
    for start in [sys.executable, __file__], [program, "script", __file__, "--"]:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "figures.json")
            subprocess.run([*start, f"--steps={args.steps}", f"--train={file}"], check=True)
            runs.append(json.loads(file.read_text()))
    (alone, own_peak), (watched, peak) = runs
    plain = statistics.median(alone)
    print(f"a plain step takes {plain:.2f} s of CPU time")
    print(
        f"the two checked steps take {watched[0] / plain:.1f} and {watched[1] / plain:.1f} of those"
    )
    print(f"an unchecked one takes {statistics.median(watched[2:]) / plain:.2f}")
    print(f"all {args.steps} take {sum(watched) / sum(alone):.2f} times as long")
    print(f"memory: {peak:.1f} GB against {own_peak:.1f}, {peak / own_peak:.2f} times")
    return None


if __name__ == "__main__":
    main()
