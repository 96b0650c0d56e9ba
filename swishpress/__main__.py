from swishpress.cli import main

main()
