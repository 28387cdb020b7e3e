"""From saved results to docs/performance.md. Nothing here imports torch."""

OURS = "stretto"  # our name among a case's contenders
HANDED_OVER = "handed to torch"  # the label of the note on a case that did not run our kernel
