from benchmarks.layers.run import main

raise SystemExit(main())
