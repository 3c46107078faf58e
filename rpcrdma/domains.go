package rpcrdma

import (
	"sync"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/uverbs"
)

// sharedDomains has one domain for all of a server's connections on a device, so that a
// buffer is pinned once. That is safe because a server hands out no keys.
type sharedDomains struct {
	// given is the program's own, which serves every connection and stays open.
	given *frwr.Domain

	mu       sync.Mutex
	byDevice map[*uverbs.Device]*sharedDomain
}

type sharedDomain struct {
	*frwr.Domain
	users int
}

func (s *sharedDomains) use(device *uverbs.Device, maxPinned int64) (*frwr.Domain, error) {
	if s.given != nil {
		return s.given, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	shared := s.byDevice[device]
	if shared == nil {
		domain, err := frwr.NewDomain(device, &frwr.DomainConfig{Server: true, MaxPinned: maxPinned})
		if err != nil {
			return nil, err
		}
		if s.byDevice == nil {
			s.byDevice = map[*uverbs.Device]*sharedDomain{}
		}
		shared = &sharedDomain{Domain: domain}
		s.byDevice[device] = shared
	}
	shared.users++
	return shared.Domain, nil
}

func (s *sharedDomains) release(device *uverbs.Device) error {
	if s.given != nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	shared := s.byDevice[device]
	shared.users--
	if shared.users > 0 {
		return nil
	}
	delete(s.byDevice, device)
	return queues.CloseTwice(shared)
}

func (s *sharedDomains) pinned() (bytes int64) {
	if s.given != nil {
		return s.given.Pinned()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, shared := range s.byDevice {
		bytes += shared.Pinned()
	}
	return bytes
}
