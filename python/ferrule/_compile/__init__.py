"""From a `Program` to a binary: emitters, toolchains and the compile cache."""
