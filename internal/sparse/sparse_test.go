package sparse

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

type memory struct {
	data  []byte
	pages map[int64]bool // that were written
}

func (m *memory) Truncate(size int64) error {
	m.data = append(m.data, make([]byte, max(0, int(size)-len(m.data)))...)[:size]
	return nil
}

func (m *memory) WriteAt(p []byte, offset int64) (int, error) {
	for at := offset; at < offset+int64(len(p)); at++ {
		m.pages[at/pageSize] = true
	}
	_ = m.Truncate(max(int64(len(m.data)), offset+int64(len(p))))
	return copy(m.data[offset:], p), nil
}

func TestOnlyPagesWithDataAreWritten(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		data, pages := make([]byte, 1+random.IntN(10*pageSize)), map[int64]bool{}
		for range random.IntN(6) {
			at := random.IntN(len(data))
			data[at], pages[int64(at/pageSize)] = 1, true
		}
		file, cut := &memory{pages: map[int64]bool{}}, random.IntN(len(data))
		must.OK(t, Fill(file, 1+random.Int64N(12*pageSize), func(w *Writer) error {
			must.Value(w.Write(data[:cut]))
			_, err := w.ReadFrom(bytes.NewReader(data[cut:]))
			return err
		}))
		if !bytes.Equal(file.data, data) || len(file.pages) != len(pages) {
			t.Fatalf("%d bytes in %d pages became %d in %d", len(data), len(pages), len(file.data), len(file.pages))
		}
	}
}
