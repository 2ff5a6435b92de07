"""Which tests go to one xdist worker, so that a server is started once and a shared run is trained once."""

# Tests with one of these fixtures share its server. The first that a test has decides.
_SERVERS = {
    "llm": "llm",
    "mm": "mm",
    "trainers": "trainers",
    "npu": "npu",
    "npu_megatron": "npu",
    "accelerator": "npu",
}
# MindSpeed-LLM has too many tests for one worker, and these files share few runs with the others.
_FILES = {
    "test_llm_families": "families",
    "test_llm_experts": "experts",
    "test_llm_tensor_parallel": "tensor-parallel",
    "test_llm_groups": "recipes",
    "test_fsdp2_trainers": "fsdp2",
    "test_fsdp2_commands": "fsdp2",
}


def group_of(item):
    """Name the test's group. Without a shared server, that is its file."""
    if item.path.stem in _FILES:
        return _FILES[item.path.stem]
    if "megatron" in item.fixturenames:  # too many for one worker, and the folders share no runs
        return f"megatron.{item.path.parent.name}"
    for fixture, group in _SERVERS.items():
        if fixture in item.fixturenames:
            return group
    return f"{item.path.parent.name}.{item.path.stem}"
