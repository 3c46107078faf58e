// Package sparse writes files so that their pages of zeros become holes.
package sparse

import (
	"bytes"
	"io"
)

const (
	pageSize = 4096
	// copySize is enough for a file of package nfs4 to keep several writes in flight.
	copySize = 4 << 20
)

var zeros [pageSize]byte

// File is a file that begins empty.
type File interface {
	io.WriterAt
	Truncate(size int64) error
}

// Skipper is a reader that can pass over zeros without reading them.
type Skipper interface {
	// SkipHole moves on to the next data, or to the end, and returns how far that is.
	SkipHole() (int64, error)
}

// Writer takes a file's bytes in order.
type Writer struct {
	file   File
	offset int64
	size   int64
}

// Fill has write supply a file of about the expected size.
func Fill(file File, expected int64, write func(*Writer) error) error {
	// XFS reserves room beyond the end of a file that grows, and keeps it where a hole follows.
	if err := file.Truncate(expected); err != nil {
		return err
	}
	w := &Writer{file: file, size: expected}
	if err := write(w); err != nil || w.offset == expected {
		return err
	}
	return file.Truncate(w.offset)
}

func (w *Writer) Write(p []byte) (n int, err error) {
	for n < len(p) {
		length, isZero := w.run(p[n:])
		if !isZero {
			if _, err := w.file.WriteAt(p[n:n+length], w.offset); err != nil {
				return n, err
			}
		}
		n, w.offset = n+length, w.offset+int64(length)
	}
	return n, nil
}

// run measures the pages at the start of p that all hold only zeros, or all hold data.
func (w *Writer) run(p []byte) (length int, isZero bool) {
	for length < len(p) {
		page := p[length:min(len(p), length+pageSize-int((w.offset+int64(length))%pageSize))]
		if zero := bytes.Equal(page, zeros[:len(page)]); length == 0 {
			isZero = zero
		} else if zero != isZero {
			break
		}
		length += len(page)
	}
	return length, isZero
}

// ReadFrom does not read the holes of a Skipper.
func (w *Writer) ReadFrom(r io.Reader) (int64, error) {
	start, buffer := w.offset, make([]byte, min(w.size, copySize))
	skipper, _ := r.(Skipper)
	for {
		if skipper != nil {
			n, err := skipper.SkipHole()
			if w.offset += n; err != nil {
				return w.offset - start, err
			}
		}
		n, readErr := r.Read(buffer)
		if _, err := w.Write(buffer[:n]); err != nil || readErr == io.EOF {
			return w.offset - start, err
		} else if readErr != nil {
			return w.offset - start, readErr
		}
	}
}
