from skillyard.cli.main import main

main()
