"""The plan, the engine file and the executors. Nothing here needs the compiler."""
