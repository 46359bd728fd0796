from target_service.cli import main

main()
