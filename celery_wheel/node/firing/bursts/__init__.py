"""Bursts: many schedules that are due at one instant.

A run may be committed only a second before its time, which is too short to read, plan, build and insert a hundred
thousand. So all of that is done earlier, and the rows are inserted in a transaction that stays open. Nobody else can
see them, an edit has nothing to undo, and a crash leaves nothing behind. In the last second that transaction checks
that the schedules are unchanged, moves them on, passes the fence and commits, as any other commit does.

This is only a short cut. The committer finds whatever it leaves out or gives up still due, and takes it as usual.
"""
