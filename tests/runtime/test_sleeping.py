"""Sleeping on an address, and the mutex that is built on it. `make portable` runs them without futexes."""

import ctypes
import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from thunkwright.codegen.native.linker import Library
from thunkwright.runtime import host
from thunkwright.runtime.core import mutexes, system
from thunkwright.runtime.core.language import WORD, Atomic, Procedure, memory


@Procedure
def sleep(fn, word, value, group):
    system.sleep_while(word, value, group)


@Procedure
def doze(fn, word, value):
    system.doze_while(word, value, 2)


@Procedure
def wake(fn, word, groups):
    system.wake(word, groups)


@Procedure
def count_slowly(fn, mutex, turns):
    """Other threads get the core between the read and the write."""
    with fn.loop(0, turns), mutexes.holding(mutex):
        before = memory(mutex + WORD)[0]
        system.yield_core(fn)
        memory(mutex + WORD)[0] = before + 1


@Procedure
def take_turns(fn, word, first, end):
    """Waits for every other number, and writes the next. One lost waking stops both players for ever."""
    with fn.loop(first, end, 2) as turn:
        with fn.repeat() as stop_if:
            seen = Atomic(word).load()
            stop_if(seen.eq(turn))
            system.sleep_while(word, seen)
        Atomic(word).add(1)
        system.wake_one(word)


@pytest.fixture(scope="module")
def native():
    procedures = sleep, doze, wake, count_slowly, take_turns
    library = Library(host.build_code(procedures), [x.routine.name for x in procedures])
    functions = types.SimpleNamespace(library=library)
    for procedure in procedures:
        name, prototype = procedure.routine.name, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * procedure.arity)
        setattr(functions, name.removeprefix("thunkwright_"), prototype(library[name]))
    return functions


def returns(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    thread.join(60)
    return not thread.is_alive()


def test_a_changed_word_prevents_sleep_and_a_doze_ends_by_itself(native):
    word = np.int64([5])
    assert returns(native.sleep, word.ctypes.data, 4, system.EVERY_WAITER)
    assert returns(native.doze, word.ctypes.data, 5)


def test_a_waking_reaches_only_its_address_and_its_groups(native):
    words = np.zeros(2, np.int64)
    places = [(words[index:].ctypes.data, group) for index, group in [(0, 1), (0, 1 << 31), (1, 1)]]
    with ThreadPoolExecutor(len(places)) as threads:
        sleepers = [threads.submit(native.sleep, word, 0, group) for word, group in places]
        finished = []
        for sleeper, place in zip(sleepers, places, strict=True):
            while wait([sleeper], 0.02).not_done:
                native.wake(*place)
            finished.append(sum(other.done() for other in sleepers))
    assert finished == [1, 2, 3]


def test_no_waking_is_lost(native):
    word = np.zeros(1, np.int64)
    threading.Thread(target=native.take_turns, args=(word.ctypes.data, 0, 4000), daemon=True).start()
    assert returns(native.take_turns, word.ctypes.data, 1, 4000) and word[0] == 4000


def test_a_mutex_admits_one_thread_at_a_time(native):
    mutex_and_count = np.zeros(2, np.int64)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: native.count_slowly(mutex_and_count.ctypes.data, 300), range(6)))
    assert mutex_and_count.tolist() == [0, 1800]
