from swishpress_worker.app import main

main()
