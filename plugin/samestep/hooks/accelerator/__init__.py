"""Working with an `Accelerator`, which the Accelerate hook and the Trainer hook both do."""
