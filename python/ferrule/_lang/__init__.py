"""The kernel language's front end: turns a Python function into an `ir.Program`.

It is a partial evaluator. It walks the function's syntax, computes whatever is constant in Python,
and emits IR for the rest. Helpers are inlined. The passes, in order:

1. Read. `text` finds and parses the function's source, `scopes` finds where each name is assigned,
   and `source` adds the globals, closure and annotations. `snapshot` keeps their values for later.
2. Translate, driven by `translate`. `statements`, `loops` and `expressions` walk the syntax and
   append IR to a `body.Body`. An expression evaluates to one of `values`, by the rules in
   `operators`, `calls`, `functions`, `printing` and `constants`. `variables` and `returns` merge
   the values that differ between run-time paths. If an attempt finds that it assumed wrongly,
   `plan` records the correction and this pass starts again.
3. Unroll, only if the kernel has a local array, or indexes a tuple or vector at run time.
   `unroll_survey` chooses the loops, and `unrolling` rewrites the IR.
4. Validate, which is `ferrule.ir`'s lowering.

Two passes copy a loop's body once for each iteration. Pass 2 *expands* a loop when the kernel's
meaning needs a constant counter. Pass 3 *unrolls* a loop for speed, and changes no result.

`kernel`, `native_kernel`, `annotations` and `intrinsics` define the names that users write, and
`dispatchable` what both kinds of kernel share. `templates` collects a kernel's `options`, constants
and types, and starts a translation when it has them all.
"""
