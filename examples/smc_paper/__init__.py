"""The SMC paper's experiments, through `semlink.components`, at a size that a CPU can train."""
