from semlink.cli import main

main()
