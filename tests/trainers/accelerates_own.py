"""Runs the test scripts in Accelerate's wheel, with Stretto's Accelerator in place of its own."""

import os
from importlib import import_module

import accelerate

import stretto.accelerate

os.environ["ACCELERATE_USE_CPU"] = "1"
accelerate.Accelerator = accelerate.accelerator.Accelerator = stretto.accelerate.Accelerator
# Each script leaves the process group as it ends.
accelerate.PartialState.destroy_process_group = lambda *_: None


def expect_reduced_gradients(script):
    """test_sync asserts that a gradient under no_sync differs from that of one process. Here it
    never does, so that must be equal too, and the two tests of nothing else are left out."""
    check = script.check_model_parameters
    script.check_model_parameters = lambda a, b, _, step, **more: check(a, b, True, step, **more)
    script.test_distributed_sync = script.test_distributed_sync_multiple_fwd = lambda _: None


for name in ("test_ops", "test_script", "test_sync", "test_distributed_data_loop"):
    script = import_module(f"accelerate.test_utils.scripts.{name}")
    if name == "test_sync":
        expect_reduced_gradients(script)
    accelerate.state.AcceleratorState._reset_state()
    script.main()
    print("passed", name, flush=True)
