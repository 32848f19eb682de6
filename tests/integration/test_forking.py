def test_a_child_can_write_to_sqlite_although_its_parent_was_writing_at_the_fork(project, sqlite_url):
    project.write(wheel_url=sqlite_url, wheel_engine_options={"connect_args": {"timeout": 10}}).python(
        """
        import multiprocessing, threading
        from celery_wheel import Wheel

        wheel, is_writing, is_forking = Wheel(app), threading.Event(), threading.Event()
        os.register_at_fork(before=wheel.context.store and is_forking.set)

        def write(connection):
            is_writing.set()
            is_forking.wait()
            time.sleep(0.2)

        threading.Thread(target=wheel.context.store.databases[0].transact, args=[write]).start()
        is_writing.wait()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: wheel.schedules.put("from the child", "task", 60, external=True)
        )
        child.start()
        child.join()
        assert [one.name for one in wheel.schedules.list()] == ["from the child"]
        """
    )
