from sandyard.cli.main import main

main()
