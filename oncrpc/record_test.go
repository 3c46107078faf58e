package oncrpc

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
)

func readerOf(parts ...[]byte) *bufio.Reader {
	return bufio.NewReader(iotest.HalfReader(bytes.NewReader(slices.Concat(parts...))))
}

func TestRecordOfFragments(t *testing.T) {
	r := readerOf(words(2), []byte("he"), words(0, recordmark.Last|3), []byte("llo"), words(recordmark.Last))
	for _, want := range []string{"hello", ""} {
		if got := must.Value(readRecord(r, nil, 5)); string(got) != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	_, err := readRecord(r, nil, 5)
	must.Match(t, err, io.EOF)
}

func TestRecordCutShort(t *testing.T) {
	stream := words(4, 1, recordmark.Last|4, 2)
	for n := 1; n < len(stream); n++ {
		_, err := readRecord(readerOf(stream[:n]), nil, 100)
		must.Match(t, err, io.ErrUnexpectedEOF)
	}
}

func TestRecordLimitCoversAllFragments(t *testing.T) {
	head, err := readRecord(readerOf(words(4, 77, recordmark.Last|8, 1, 0)), nil, 11)
	must.Match(t, err, ErrTooLarge)
	if xid, direction := Peek(head); xid != 77 || direction != ReplyMessage {
		t.Errorf("the head is %x", head)
	}
}

func TestAMarkAloneTakesLittleMemory(t *testing.T) {
	record, err := readRecord(readerOf(words(recordmark.Last|DefaultMaxMessage, 1)), nil, DefaultMaxMessage)
	if must.Match(t, err, io.ErrUnexpectedEOF); cap(record) > 2*recordStep {
		t.Errorf("4 bytes took %d", cap(record))
	}
}

func FuzzRecord(f *testing.F) {
	f.Add(words(4, 1, 0, recordmark.Last|4, 2, recordmark.Last), uint16(8))
	f.Add(words(0xffffffff, 1, 1), uint16(100))
	f.Fuzz(func(t *testing.T, stream []byte, limit uint16) {
		var record []byte
		for r, total := readerOf(stream), 0; ; {
			var err error
			if record, err = readRecord(r, record, int(limit)); err != nil {
				if !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, ErrTooLarge) {
					t.Fatal(err)
				}
				return
			}
			if total += recordmark.Len + len(record); len(record) > int(limit) || total > len(stream) {
				t.Fatalf("a record of %d bytes", len(record))
			}
			if again := must.Value(readRecord(readerOf(recordmark.Append(nil, len(record)), record), nil, int(limit))); !bytes.Equal(again, record) {
				t.Fatalf("%x came back as %x", record, again)
			}
		}
	})
}
