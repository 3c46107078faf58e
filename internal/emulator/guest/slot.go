package guest

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"

	"github.com/verbena-rdma/verbena/internal/emulator/card"
)

// cardOrder is something that the host does to the guest's software card.
type cardOrder string

const (
	plugIn       cardOrder = "plug in"
	linkDown     cardOrder = "link down"
	linkUp       cardOrder = "link up"
	kill         cardOrder = "kill"
	revive       cardOrder = "revive"
	breakAll     cardOrder = "break the connections"
	reportCounts cardOrder = "counts"
	reportState  cardOrder = "state"
)

// cardSlot is where the card goes on the guest's PCI bus. QEMU 10 crashes if a
// proxy device shares its interrupt link with one that a driver has enabled.
// The links repeat every four slots, and virtio has 2 to 4.
const cardSlot = "5"

// slot is the host's side of the software card. QEMU can neither save nor wake
// a guest that has it, so it is plugged in when the guest asks.
type slot struct {
	card    *card.Card
	monitor *monitor
	proxyFD int // QEMU's end of the card's socket
	served  sync.WaitGroup
	failure error
}

// addCard gives a QEMU that has yet to start the sockets for a card.
func (p *process) addCard(config card.Config) error {
	proxy, proxyFD, proxyErr := p.addSocket()
	qtest, qtestFD, qtestErr := p.addSocket()
	if err := errors.Join(proxyErr, qtestErr); err != nil {
		return err
	}
	// Without KVM the proxy has no way to interrupt. QEMU's test protocol can
	// write to any address, and an MSI-X interrupt is such a write.
	p.cmd.Args = append(p.cmd.Args, "-chardev", fmt.Sprintf("socket,id=qtest,fd=%d", qtestFD), "-qtest", "chardev:qtest", "-qtest-log", "none")
	s := &slot{monitor: &p.monitor, proxyFD: proxyFD}
	s.card = card.New(config, func(address uint64, data uint32) { _, _ = fmt.Fprintf(qtest, "writel %#x %#x\n", address, data) })
	s.served.Go(func() { _, _ = io.Copy(io.Discard, qtest) })
	s.served.Go(func() {
		// Closing the socket frees a QEMU that waits for an answer.
		s.failure = errors.Join(s.card.Serve(proxy), proxy.Close())
	})
	p.card = s
	return nil
}

func (s *slot) obey(order cardOrder) (a answer, err error) {
	switch order {
	case plugIn:
		_, err = s.monitor.execute("device_add", map[string]any{"driver": "x-pci-proxy-dev", "id": "card", "fd": strconv.Itoa(s.proxyFD), "addr": cardSlot})
	case linkDown, linkUp:
		s.card.SetLink(order == linkUp)
	case kill, revive:
		s.card.SetDead(order == kill)
	case breakAll:
		s.card.FailConnections()
	case reportCounts:
		a.Counts = s.card.Counts()
	case reportState:
		a.Report = s.card.Report()
	default:
		err = fmt.Errorf("the card knows no order %q", order)
	}
	return a, err
}

// verdict returns what went wrong with the card, once QEMU has ended.
func (s *slot) verdict() error {
	s.card.Halt()
	s.served.Wait()
	if faults := errors.Join(s.card.ProviderFaults()...); faults != nil {
		return errors.Join(s.failure, fmt.Errorf("the software card found faults in the mlx5 provider:\n%w", faults))
	}
	return s.failure
}

// parseCard reads the shape of a card: words, in any case, between commas or spaces.
func parseCard(text string) (config card.Config, err error) {
	for word := range strings.FieldsSeq(strings.ReplaceAll(strings.ToLower(text), ",", " ")) {
		switch strings.ReplaceAll(word, "_", "-") {
		case "vf":
			config.Physical = false
		case "pf":
			config.Physical = true
		case "no-wc":
			config.NoWriteCombining = true
		default:
			return config, fmt.Errorf("the card cannot be %q; give vf or pf for a virtual or a physical function, and no-wc for no write-combining", word)
		}
	}
	return config, nil
}
