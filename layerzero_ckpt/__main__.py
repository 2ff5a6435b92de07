from layerzero_ckpt.cli import main

main()
