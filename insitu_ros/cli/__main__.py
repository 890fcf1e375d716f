from insitu_ros.cli.main import main

raise SystemExit(main())
