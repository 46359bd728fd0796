from draft_service.cli import main

main()
