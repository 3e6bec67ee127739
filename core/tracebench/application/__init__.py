"""Records a whole decision, which is one call of a function, so that a replay can run the function again.

The function's source is not enough for that. It also reads globals, such as a threshold, a model or a client, which the
application built as it started. A replay cannot repeat the whole start-up, since that may train a model, fill a database
or run a batch. Nor can the globals simply be pickled, since they may hold other people's data. So:

1. `state` records the value of each global that the function reads, as far as that is safe.
2. `slices` chooses the few top-level statements that build the remaining globals.
3. `requirements` alternates between those two until nothing more is needed, and `start_up_files` adds the files.
4. `stored_parts` writes the result to the store. `snapshot` does all this once, then checks each call for changes.

Memory may also change after start-up. `usage` tells from the source what may change and how it is read, and `watches`
notices what the source does not show. `changes` then chooses between recording the `keys` that are read and naming a gap,
and `overlaps` checks that nothing else changed them meanwhile. `form_values` finds the globals that are set for each person,
`fetches` the data that start-up took from outside, and `caches` makes each hit in a cache a step.

In a replay, `start_up` runs the chosen statements, `restorer` puts the recorded values back, and `checkpoint` undoes one
decision's changes before the next.
"""
