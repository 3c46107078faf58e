package oncrpc

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/verbena-rdma/verbena/internal/transport/recordmark"
)

// A record's buffer starts at this size and then at most doubles with the bytes
// that have come, so a mark alone cannot make it large.
const recordStep = 64 << 10

// DefaultMaxMessage is the default limit of a message over TCP: 16 MiB of data
// and 64 KiB for all the rest.
const DefaultMaxMessage = 16<<20 + 64<<10

// readRecord reads one record of at most limit bytes and returns it, in the
// memory of buffer if that is large enough. It returns [io.EOF] only between
// records. With [ErrTooLarge] it returns the first bytes, enough for [Peek],
// and r is then out of step.
func readRecord(r *bufio.Reader, buffer []byte, limit int) ([]byte, error) {
	record := buffer[:0]
	for first := true; ; first = false {
		word, err := r.Peek(recordmark.Len)
		if err != nil {
			if first && len(word) == 0 {
				return record, err
			}
			return record, cutShort(err)
		}
		size, last := recordmark.Parse(word)
		_, _ = r.Discard(recordmark.Len) // it is buffered
		if size > limit-len(record) {
			record, _ = readMore(r, record, min(size, 2*unit-len(record)))
			return record, fmt.Errorf("%w: a record has more than the limit of %d bytes", ErrTooLarge, limit)
		}
		if record, err = readMore(r, record, size); err != nil || last {
			return record, err
		}
	}
}

func readMore(r io.Reader, record []byte, size int) ([]byte, error) {
	for size > 0 {
		have := len(record)
		step := min(size, max(cap(record)-have, have, recordStep))
		record = slices.Grow(record, step)[:have+step]
		if n, err := io.ReadFull(r, record[have:]); err != nil {
			return record[:have+n], cutShort(err)
		}
		size -= step
	}
	return record, nil
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
