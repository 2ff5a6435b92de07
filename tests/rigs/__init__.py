"""Ways to run code on several real ranks. Nothing here imports Megatron into the test process."""
