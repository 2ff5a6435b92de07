"""An ordinary Megatron training script that knows nothing of layerzero-ckpt, made to run on a CPU.

torchrun --nproc-per-node 2 -m patches pretrain_gpt.py --fsdp 1 --save ckpt --load ckpt --save-interval 3
"""

import cpu_stand_in

if __name__ == "__main__":
    cpu_stand_in.install()
    import tiny_gpt

    tiny_gpt.main()
