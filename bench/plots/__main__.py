from bench.plots.notebooks import main

main()
