"""Continues a prompt: `ferrule generate` with f32's accuracy, so its tokens are transformers'."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["generate", "--precision", "exact"]
    runpy.run_module("ferrule", run_name="__main__")
