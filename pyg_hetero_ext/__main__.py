from pyg_hetero_ext.experiments.cli import main

main()
