from cannsim_perf.cli import main

main()
