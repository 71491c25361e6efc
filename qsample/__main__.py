from qsample.cli import main

main()
