package rdmacm

import (
	"os"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// spy stands between the package and a kernel, and sees each rdma_cm command.
type spy struct {
	sys.Kernel
	openError error

	mu   sync.Mutex
	hook func(command uint32) (withhold bool, result error)
	// told counts the commands that end something, by command and identifier.
	told map[[2]uint32]int
}

func newSpy(t *testing.T) *spy {
	s := &spy{Kernel: sys.Current(), told: map[[2]uint32]int{}}
	t.Cleanup(sys.Use(s))
	return s
}

func (s *spy) intercept(hook func(command uint32) (withhold bool, result error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hook = hook
}

func (s *spy) count(command uint32, id cmID) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.told[[2]uint32{command, id.number}]
}

func (s *spy) Open(path string) (sys.File, error) {
	if path != channelPath {
		return s.Kernel.Open(path)
	}
	if s.openError != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: s.openError}
	}
	file, err := s.Kernel.Open(path)
	return spiedFile{file, s}, err
}

type spiedFile struct {
	sys.File
	spy *spy
}

func (f spiedFile) Write(raw []byte) error {
	header := abi.Decode[abi.RdmaUcmCmdHdr](raw)
	body := raw[len(raw)-int(header.In):]
	f.spy.mu.Lock()
	defer f.spy.mu.Unlock()
	switch header.Cmd {
	case abi.RDMA_USER_CM_CMD_DISCONNECT:
		f.spy.told[[2]uint32{header.Cmd, abi.Decode[abi.RdmaUcmDisconnect](body).Id}]++
	case abi.RDMA_USER_CM_CMD_DESTROY_ID:
		f.spy.told[[2]uint32{header.Cmd, abi.Decode[abi.RdmaUcmDestroyId](body).Id}]++
	}
	if f.spy.hook != nil {
		if withhold, result := f.spy.hook(header.Cmd); withhold {
			return result
		}
	}
	return f.File.Write(raw)
}
