"""The operator library. Internal: operators are reached by name, from scenarios, `Stream.op` and aclnn."""
