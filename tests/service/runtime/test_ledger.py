from service.runtime.errors import RequestError
from service.runtime.ledger import Ledger
from service.runtime.records import RequestRecord


def test_answers_close_together_wait_for_a_later_one_an_error_or_a_reader():
    ledger, heard = Ledger(), []
    ledger.listeners.append(lambda record: heard.append(record.ended))

    def heard_after(ended, error=None):
        record = RequestRecord("a", 0, 9, 1)
        record.ended, record.error = ended, error
        ledger.add(record)
        return len(heard)

    assert [heard_after(each) for each in (1, 1.001, 1.002, 2, 2.001)] == [1, 1, 1, 4, 4]
    assert [heard_after(2.002, RequestError("queue", "Full.")), heard_after(2.003)] == [6, 6]
    ledger.flush()
    assert heard == [1, 1.001, 1.002, 2, 2.001, 2.002, 2.003]
