from ebpf_trace.cli.main import main

main()
